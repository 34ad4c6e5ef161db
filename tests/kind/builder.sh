# shellcheck shell=bash
# Lets our Dockerfiles build in the sealed Docker, which can reach no registry, package mirror or crate.

BUILDER=$CACHE/builder-2

# Stands in for the official Rust image. The packages that a build may ask for are downloaded, but not installed.
make_builder() {
  say "making a Debian with a compiler (about two minutes)"
  quietly unshare --mount debootstrap --variant=minbase --include=gcc,libc6-dev bookworm "$1"
  install_in "$1" 'apt-get install -y --download-only --no-install-recommends clang libbpf-dev iptables netbase \
      libprotobuf-dev protobuf-compiler
    mv /var/cache/apt/archives /var/cache/offline'
  echo 'Dir::Cache::Archives "/var/cache/offline"; Acquire::Retries "0";' >"$1/etc/apt/apt.conf.d/offline"
}

import_rust_image() {
  local base added=$STATE/builder
  base=$(awk '$1 == "FROM" {print $2; exit}' "$REPO/proxy-rs/Dockerfile")
  mkdir -p "$added/.cargo"
  quietly env -C "$REPO" cargo vendor --locked "$added/vendor"
  printf '[source]\ncrates-io.replace-with = "copy"\ncopy.directory = "/vendor"\n' >"$added/.cargo/config.toml"
  tar -c -C "$BUILDER" . -C "$added" .cargo vendor \
    -C "$(rustc --print sysroot)" --transform 's,^\(bin\|lib\),opt/rust/&,S' bin lib |
    quietly sealed docker import -c 'ENV PATH=/opt/rust/bin:/usr/sbin:/usr/bin' - "$base"
}
