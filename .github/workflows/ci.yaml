name: ci
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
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
  conformance:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        kubernetes: [1.34.3, 1.35.0, 1.36.3, 1.37.0]
    env:
      KUBERNETES: ${{ matrix.kubernetes }}
      MATCHING_SUITE: "1"
      CONTAINERD: "2"
      FOCUS: '\[NodeConformance\]|\[sig-(node|network|storage)\].*\[Conformance\]'
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: sudo --preserve-env env "PATH=$PATH" make conformance
