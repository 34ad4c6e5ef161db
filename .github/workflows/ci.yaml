name: ci
on:
  push:
    branches: [main]
    tags: [v*]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
  dist:
    # The oldest system that the binaries are to run on.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: sudo --preserve-env env "PATH=$PATH" make dist image
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            target/dist
            target/proxy-rs.oci.tar
