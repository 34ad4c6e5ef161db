# shellcheck shell=bash
# Other versions of containerd than the nodes' own 1.7, each with its runc, and of nft, from the Debian releases before
# and after theirs. Also crun.

declare -A CONTAINERD_RELEASES=([1.6]=bookworm [2]=forky)
CRUN=$CACHE/crun

fetch_containerd() {
  local release=${CONTAINERD_RELEASES[${1##*-}]}
  say "fetching containerd ${1##*-}"
  unpack_packages "$1" "$release" download "containerd/$release" "runc/$release"
}

set_up_runtimes() {
  local version
  set_up
  for version in "${!CONTAINERD_RELEASES[@]}"; do once "$CACHE/containerd-$version" fetch_containerd; done
  once "$CRUN" fetch_crun
}

fetch_crun() {
  say "fetching crun"
  unpack_packages "$1" trixie install crun
}

# use_crun ROOT: for a node that has not booted. It takes runc's name, so that every runtime handler uses it.
use_crun() {
  [[ -e $CRUN.done ]] || die "crun is missing: run '$LAB/lab setup-runtimes'"
  mkdir -p "$1/usr/sbin"
  cp -a "$CRUN/usr/lib" "$1/usr/"
  cp "$CRUN/usr/bin/crun" "$1/usr/sbin/runc"
}

# switch_containerd NODE VERSION: as an upgrade of its package does, under the running containers.
switch_containerd() {
  local program
  [[ -v CONTAINERD_RELEASES[$2] ]] || die "the lab has containerd ${!CONTAINERD_RELEASES[*]}, not '$2'"
  [[ -e $CACHE/containerd-$2.done ]] || die "containerd $2 is missing: run '$LAB/lab setup-runtimes'"
  for program in containerd containerd-shim-runc-v2 ctr; do
    put "$1" "/usr/bin/$program" 755 <"$CACHE/containerd-$2/usr/bin/$program"
  done
  [[ ${OCI_RUNTIME:-} == crun ]] || put "$1" /usr/sbin/runc 755 <"$CACHE/containerd-$2/usr/sbin/runc"
  on_node "$1" systemctl restart containerd
}

fetch_old_nft() {
  say "fetching nft 0.9.8"
  unpack_packages "$1" bullseye download {nftables,libnftables1,libnftnl11,libedit2,libjansson4,libxtables12,libmnl0}/bullseye
}

set_up_old_nft() {
  set_up
  once "$CACHE/nft-0.9.8" fetch_old_nft
}

fetch_rpm() {
  say "fetching rpm"
  unpack_packages "$1" trixie install rpm
}

set_up_rpm() {
  set_up
  once "$CACHE/rpm" fetch_rpm
}
