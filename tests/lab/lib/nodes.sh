# shellcheck shell=bash
# A node's life: its network, its files, booting, joining and removal. All addresses follow from the number in its name.

node_ip() { echo "172.30.0.$((10 + ${1#node}))"; }
node_ip6() { echo "fd00:30::$((10 + ${1#node}))"; }
pod_cidr() { echo "10.244.${1#node}.0/24"; }
pod_cidr6() { echo "fd00:244:0:${1#node}::/64"; }

# on_node NODE COMMAND...
on_node() {
  if [[ -e $STATE/$1/key ]]; then
    on_machine "$@"
    return
  fi
  [[ -s $STATE/$1/pid ]] || die "no node named '$1' is running"
  nsenter --all --root --wd --target "$(<"$STATE/$1/pid")" \
    env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root "${@:2}"
}

# put NODE PATH [MODE]: writes the input to a file on a node, even if that is a running program.
put() {
  # shellcheck disable=SC2016  # the node's shell expands these
  on_node "$1" sh -ec 'mkdir -p "${0%/*}"; cat >"$0.new"; chmod "$1" "$0.new"; mv "$0.new" "$0"' "$2" "${3:-644}"
}

# Prints a name that this lab has never used, so that a new node meets nothing of an old one's. The last has the
# address .252, since a test moves a node to .253.
claim_node_name() {
  local number
  for number in {1..242}; do
    if mkdir "$STATE/node$number" 2>/dev/null; then
      echo "node$number"
      return
    fi
  done
  die "this lab has used all its node names: start it again"
}

# route_to_pods NAMESPACE NODE
route_to_pods() {
  ip -n "$1" route add "$(pod_cidr "$2")" via "$(node_ip "$2")"
  ! dual_stack || ip -n "$1" route add "$(pod_cidr6 "$2")" via "$(node_ip6 "$2")"
}

connect_node() {
  local node=$1 ns=$HUB.$1 other
  ip netns add "$ns"
  ip netns exec "$ns" sysctl -qew net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-ip{,6}tables=1 \
    net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
  ip -n "$HUB" link add "$node" up master br0 type veth peer name eth0 netns "$ns"
  ip -n "$ns" link set lo up
  ip -n "$ns" link set eth0 up
  ip -n "$ns" addr add "$(node_ip "$node")/24" dev eth0
  ip -n "$ns" route add default via "$HUB_IP"
  if dual_stack; then
    ip -n "$ns" addr add "$(node_ip6 "$node")/64" dev eth0 nodad
    ip -n "$ns" route add default via "$HUB_IP6"
  fi
  route_to_pods "$HUB" "$node"
  for other in $(<"$STATE/shared-nodes"); do
    [[ $other == "$node" ]] || route_to_pods "$ns" "$other"
  done
}

# cni_config NODE
cni_config() {
  render cni.conflist \
    "RANGES=$(families "[{\"subnet\": \"$(pod_cidr "$1")\"}]" "[{\"subnet\": \"$(pod_cidr6 "$1")\"}]")" \
    "ROUTES=$(families '{"dst": "0.0.0.0/0"}' '{"dst": "::/0"}')" \
    "SYSCTLS=$(! dual_stack || echo '"net.ipv6.conf.default.accept_dad": "0"')"
}

# mask_host_units ROOT: these would change the host's kernel, or serve nothing on a node.
mask_host_units() {
  local unit
  for unit in systemd-{sysctl,binfmt,modules-load,firstboot,pstore}.service proc-sys-fs-binfmt_misc.automount \
    {docker-registry,e2scrub_reap,etcd,nftables}.service getty.target {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer; do
    ln -sf /dev/null "$1/etc/systemd/system/$unit"
  done
}

# trim_boot ROOT: leaves out what a container has no use for. The tests boot over a hundred nodes, and reload each often.
trim_boot() {
  local unit generator
  for unit in {ldconfig,systemd-{journal-catalog-update,journal-flush,remount-fs,sysusers,update-done}}.service \
    systemd-tmpfiles-setup-dev{,-early}.service {dev-hugepages,dev-mqueue,sys-fs-fuse-connections,sys-kernel-{debug,tracing}}.mount; do
    ln -s /dev/null "$1/etc/systemd/system/$unit"
  done
  mkdir "$1"/etc/systemd/{system-generators,journald.conf.d}
  for generator in "$ROOTFS"/usr/lib/systemd/system-generators/*; do : >"$1/etc/systemd/system-generators/${generator##*/}"; done
  # The kernel's log is the host's, and tells of every other node.
  printf '[Journal]\nReadKMsg=no\n' >"$1/etc/systemd/journald.conf.d/lab.conf"
}

# Writes what a node has beyond Debian's packages. The tools appear on it at /opt/lab.
write_node_files() {
  local node=$1 files=$STATE/$1/files plugin
  cp -r "$LAB/node" "$files"
  mkdir -p "$files"/{etc/{cni/net.d,default,kubernetes/{manifests,patches},systemd/system/multi-user.target.wants},opt/{cni/bin,lab},usr/bin}
  ln -s /opt/lab/bin/{kubeadm,kubectl,kubelet,kube-proxy} "$files/usr/bin/"
  for plugin in "$TOOLS"/lib/cni/*; do ln -s "/opt/lab/lib/cni/${plugin##*/}" "$files/opt/cni/bin/"; done
  ln -s /usr/lib/systemd/system/kubelet.service "$files/etc/systemd/system/multi-user.target.wants/"
  mask_host_units "$files"
  : >"$files/etc/machine-id"
  echo "$node" >"$files/etc/hostname"
  echo "nameserver $HUB_IP" >"$files/etc/resolv.conf"
  printf '127.0.0.1 localhost\n%s %s\n' "$(node_ip "$node")" "$node" >"$files/etc/hosts"
  echo "KUBELET_EXTRA_ARGS=--node-ip=$(families "$(node_ip "$node")" "$(node_ip6 "$node")")" >"$files/etc/default/kubelet"
  mkdir "$files/usr/lib/systemd/system/kube-proxy.service.d"
  printf '[Service]\nEnvironment=PROXY_RS_EMULATED_VERSION=%s\n' "$MINOR_VERSION" \
    >"$files/usr/lib/systemd/system/kube-proxy.service.d/lab.conf"
  cni_config "$node" >"$files/etc/cni/net.d/10-lab.conflist"
  mkdir -p "$files/etc/containerd/certs.d"/{_default,"$PRIVATE_REGISTRY"}
  render hosts.toml "REGISTRY=$OPEN_REGISTRY" >"$files/etc/containerd/certs.d/_default/hosts.toml"
  render hosts.toml "REGISTRY=$PRIVATE_REGISTRY" >"$files/etc/containerd/certs.d/$PRIVATE_REGISTRY/hosts.toml"
}

# Asking systemd costs several processes, so a container is asked only once containerd has made its socket.
is_booted() {
  if [[ ! -e $STATE/$1/key ]]; then
    [[ -s $STATE/$1/pid && -S /proc/$(<"$STATE/$1/pid")/root/run/containerd/containerd.sock ]] || return
  fi
  on_node "$1" systemctl is-active containerd
}

# boot_node NODE [container|vm]: starts systemd and containerd, with the lab's kubelet, which waits for kubeadm.
boot_node() {
  connect_node "$1"
  write_node_files "$1"
  [[ ${2:-container} != container ]] || trim_boot "$STATE/$1/files"
  case ${OCI_RUNTIME:-runc} in
    runc) ;;
    crun) use_crun "$STATE/$1/files" ;;
    *) die "OCI_RUNTIME is '$OCI_RUNTIME', and not 'runc' or 'crun'" ;;
  esac
  [[ $(<"$STATE/kubelet") != ours ]] || preinstall_our_kubelet "$STATE/$1/files"
  setsid --fork nsenter --net="/run/netns/$HUB.$1" "$LAB/boot-${2:-container}" "$1" </dev/null >"$STATE/$1/console.log" 2>&1
  (await is_booted "$1") || die "$1 did not boot: $(<"$STATE/$1/console.log")"
  [[ -z ${CONTAINERD:-} ]] || switch_containerd "$1" "$CONTAINERD"
}

# join_node NODE: any but the shared nodes is tainted, so that only the pods that name it run there.
join_node() {
  local taints='[{key: lab/throwaway, effect: NoSchedule}]' cidrs
  if grep -qx "$1" "$STATE/shared-nodes"; then taints='[]'; fi
  render join.yaml "HUB_IP=$HUB_IP" "TOKEN=$TOKEN" "TAINTS=$taints" | put "$1" /etc/kubernetes/join.yaml
  on_node "$1" kubeadm join --config /etc/kubernetes/join.yaml &>"$STATE/$1/join.log" ||
    die "$1 did not join: $(tail -n 15 "$STATE/$1/join.log" && on_node "$1" journalctl -u kubelet -n 30 -o cat)"
  cidrs=$(families "\"$(pod_cidr "$1")\"" "\"$(pod_cidr6 "$1")\"")
  await hub kubectl patch node "$1" -p "{\"spec\": {\"podCIDR\": \"$(pod_cidr "$1")\", \"podCIDRs\": [$cidrs]}}"
}

# Ends all that runs in one of the lab's network namespaces, and removes it.
remove_namespace() {
  [[ -e /run/netns/$1 ]] || return 0
  ip netns pids "$1" | xargs -r kill -9 2>/dev/null || true
  ip netns del "$1"
}

# remove_cgroups FILE: those that it lists. runc freezes a container for a moment, and on cgroup v1 that outlasts a kill.
remove_cgroups() {
  local group status=0
  while read -r group; do
    [[ -d $group ]] || continue
    find "$group" -name freezer.state -exec sh -c 'echo THAWED | tee "$@"' thaw {} + >/dev/null
    find "$group" -depth -type d -delete || status=1
  done <"$1"
  return "$status"
}

# destroy_node NODE: its empty folder stays, to keep the name taken.
destroy_node() {
  remove_namespace "$HUB.$1"
  [[ ! -e $STATE/$1/cgroups ]] || await remove_cgroups "$STATE/$1/cgroups"
  find "${STATE:?}/$1" -xdev -mindepth 1 -delete
}

remove_node() {
  [[ $1 == node* && -d $STATE/$1 ]] || die "no node named '$1'"
  destroy_node "$1"
  quietly hub kubectl delete node "$1" --ignore-not-found --wait=false
}
