# shellcheck shell=bash disable=SC2034  # the scripts that source this file use its names
# Names and helpers shared by the lab's scripts.

DEFAULT_KUBERNETES=1.34.3
[[ -z ${LAB_RELEASE:-} ]] || KUBERNETES=$("$LAB_RELEASE/kubelet" --version | sed -E 's/^Kubernetes v([0-9.]+).*/\1/')
KUBERNETES=${KUBERNETES:-$DEFAULT_KUBERNETES}
MINOR_VERSION=${KUBERNETES%.*}
ARCHITECTURE=$(dpkg --print-architecture)
LAB=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
REPO=$(readlink -f "$LAB/../..")
BUILT=${CARGO_TARGET_DIR:-$REPO/target}/debug
OUR_DAEMONS=${BUILT%/*}/${LAB_PROFILE:-debug}

# Nothing in the cache changes once it is complete: other contents get another name. So labs can share it.
CACHE=${LAB_CACHE:-/var/cache/kubelet-rs/lab}
TOOLS=$CACHE/tools-$KUBERNETES
ROOTFS=$CACHE/rootfs-$(cksum <"$LAB/node-packages.txt" | cut -d' ' -f1)
BASE_IMAGES=$CACHE/images-1
PROMETHEUS=$CACHE/prometheus
TRAEFIK=$CACHE/traefik

NAME=${LAB_NAME:-default}
STATE=/var/tmp/kubelet-rs/$NAME
HUB=lab.$NAME # the network namespace of the control plane, and the router between the nodes
HUB_IP=172.30.0.1
HUB_IP6=fd00:30::1
TOKEN=abcdef.0123456789abcdef

export PATH=$TOOLS/bin:$PATH:/usr/sbin:/sbin KUBECONFIG=$STATE/conf/super-admin.conf

say() { echo "lab: $*" >&2; }

die() {
  say "$@"
  exit 1
}

need_root() { ((EUID == 0)) || die "needs root, to make namespaces and cgroups"; }

need_lab() { [[ -e /run/netns/$HUB ]] || die "the lab '$NAME' is not running: start it with '$LAB/lab up'"; }

dual_stack() { [[ -d /proc/sys/net/ipv6 ]]; }

# families V4 V6: the first, and the second too where the kernel has IPv6.
families() { if dual_stack; then echo "$1,$2"; else echo "$1"; fi; }

POD_CIDRS=$(families 10.244.0.0/16 fd00:244::/48)
SERVICE_CIDRS=$(families 10.96.0.0/16 fd00:96::/112)

hub() { nsenter --net="/run/netns/$HUB" "$@"; }

# await COMMAND...: repeats the command until it succeeds.
await() {
  local deadline=$((SECONDS + ${PATIENCE:-180})) output
  until output=$("$@" 2>&1); do
    ((SECONDS < deadline)) || die "gave up on '$*': $output"
    sleep 0.3
  done
}

# expect WHAT WANTED COMMAND...: fails unless the command prints that.
expect() {
  local found
  found=$("${@:3}")
  [[ $found == "$2" ]] || die "$1: expected '$2', found '$found'"
  say "ok: $1"
}

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || die "'$*' failed: $output"
}

# render FILE NAME=VALUE...: prints a template with each @NAME@ replaced.
render() {
  local text pair
  text=$(<"$LAB/templates/$1")
  for pair in "${@:2}"; do text=${text//"@${pair%%=*}@"/${pair#*=}}; done
  echo "$text"
}

# side_by_side FUNCTION ITEM...: calls the function on all items at once, and fails if any call does.
side_by_side() {
  local item job jobs=()
  for item in "${@:2}"; do
    "$1" "$item" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
}
