# Builds the packages and the image for every change, and publishes them with the chart for a tag such as v0.2.0.
name: release
on:
  push:
    branches: [main]
    tags: [v*]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    if: github.ref_type == 'tag'
    uses: ./.github/workflows/ci.yaml
  dist:
    # Binaries that are built on a newer system would not run on Ubuntu 22.04.
    runs-on: ubuntu-24.04
    container: debian:12
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates curl git make
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.95
      - run: make dist image
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            target/dist
            target/proxy-rs.oci.tar
  publish:
    if: github.ref_type == 'tag'
    needs: [test, dist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {name: dist, path: target}
      - run: dist/publish target "$GITHUB_REF_NAME" "ghcr.io/${GITHUB_REPOSITORY,,}"
        env:
          GH_TOKEN: ${{ github.token }}
