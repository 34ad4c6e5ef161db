# shellcheck shell=bash
# The real kind, on a Docker that is sealed in the lab, with a node image made of the lab's root filesystem.

KIND=$ROOTFS-kind-1
IMAGE=lab/node:v$KUBERNETES

# A copy of a node's root filesystem that runs Docker, and holds Debian's source of kind.
make_docker_host() {
  local root=$KIND/rootfs
  cp -a "$ROOTFS" "$root"
  sed -n 's/^deb /deb-src /p' "$root/etc/apt/sources.list" >"$root/etc/apt/sources.list.d/source.list"
  install_in "$root" 'apt-get install -y --no-install-recommends docker.io docker-cli kind
    env -C /usr/src apt-get source --tar-only kind'
  mask_host_units "$root"
  install "$REPO/tests/kind/init" "$root/usr/sbin/init"
  install -D -t "$KIND/bin" "$root"/usr/bin/{docker,kind}
}

make_node_image() {
  local root=$KIND/node
  cp -a "$ROOTFS" "$root"
  mask_host_units "$root"
  tar -C "$root" -xf "$KIND"/rootfs/usr/src/kind_*.orig.tar.* --strip-components 4 --wildcards '*/images/base/files/*'
  chmod +x "$root"/usr/local/bin/* "$root"/kind/bin/*
  install "$REPO/tests/kind/init" "$root/usr/sbin/init"
  install "$TOOLS"/bin/{kubectl,kubeadm,kubelet} "$root/usr/bin/"
  mkdir -p "$root"/{etc/kubernetes/manifests,opt/cni/bin}
  cp -L "$TOOLS"/lib/cni/{bridge,ptp,host-local,loopback,portmap,tuning,bandwidth} "$root/opt/cni/bin/"
  ln -s /usr/bin/containerd "$root/usr/local/bin/"
  printf 'v%s' "$KUBERNETES" >"$root/kind/version"
  : >"$root/etc/machine-id"
  echo ReadKMsg=no >>"$root/etc/systemd/journald.conf"
  chroot "$root" ctr oci spec | jq 'del(.process.rlimits)' >"$root/etc/containerd/cri-base.json"
  # The lab's settings for containerd's CRI plugin take the place of one line in the same table of kind's.
  grep -E '^(restrict_oom|disable_apparmor|cni\.|registry\.)' "$LAB/node/etc/containerd/config.toml" |
    sed -i -e '/restrict_oom_score_adj = false/{r /dev/stdin' -e 'd}' "$root/etc/containerd/config.toml"
  mkdir -p "$root/etc/containerd/certs.d/_default"
  render hosts.toml "REGISTRY=$OPEN_REGISTRY" >"$root/etc/containerd/certs.d/_default/hosts.toml"
  quietly chroot "$root" systemctl enable kubelet undo-mount-hacks
  tar -C "$root" -cf "$KIND/node.tar" .
  rm -rf "$root"
}

build_kind() {
  say "installing Docker and kind (about two minutes)"
  mkdir -p "$KIND"
  make_docker_host
  make_node_image
}

# One image under every name that kubeadm asks for. Only CoreDNS relies on the entry point.
push_kind_images() {
  local root=$STATE/control-plane
  mkdir -p "$root"
  tar -C "$ROOTFS" -c lib lib64 usr/{lib64,sbin,lib/x86_64-linux-gnu} etc/alternatives | tar -C "$root" -x
  install -D -t "$root/usr/local/bin" "$ROOTFS/usr/bin/etcd" \
    "$TOOLS"/bin/{coredns,kube-{apiserver,controller-manager,scheduler,proxy}}
  push_image "$root" '{"Entrypoint": ["coredns"]}' \
    kind/kube-{apiserver,controller-manager,scheduler,proxy}:"v$KUBERNETES" kind/etcd:3.5.0-lab kind/coredns:lab
  rm -rf "$root"
}

# Docker's host shares the hub's network, which has no route out. Files and tools stay the caller's.
sealed() {
  hub env PATH="$KIND/bin:$PATH" DOCKER_CONFIG="$STATE/docker-client" KIND_EXPERIMENTAL_PROVIDER=docker \
    DOCKER_HOST="unix:///proc/$(<"$STATE/node0/pid")/root/run/docker.sock" "$@"
}

start_docker() {
  mkdir -p "$STATE"/{node0/files/opt/lab,conf}
  : >"$STATE/shared-nodes"
  ip netns add "$HUB"
  hub ip link set lo up
  hub ip addr add "$HUB_IP/32" dev lo
  start_registries
  BOOT_FROM=$KIND/rootfs hub setsid --fork "$LAB/boot-container" node0 </dev/null >"$STATE/node0/console.log" 2>&1
  push_kind_images
  await test -s "$STATE/node0/pid"
  # Under this name, `lab down` finds it.
  ip netns attach "$HUB.node0" "$(<"$STATE/node0/pid")"
  await sealed docker info
  quietly sealed docker import -c 'ENV container=docker PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin' \
    -c 'STOPSIGNAL SIGRTMIN+3' -c 'ENTRYPOINT ["/usr/local/bin/entrypoint", "/sbin/init"]' "$KIND/node.tar" "$IMAGE"
}

# In the place of kind's CNI: the lab's plugins on each node, and a route to the pods of every other.
connect_pods() {
  local nodes name subnet other address
  quietly sealed kubectl wait --for=jsonpath='{.spec.podCIDR}' nodes --all --timeout 90s
  nodes=$(sealed kubectl get nodes -o json | jq -r '.items[] |
    "\(.metadata.name) \(.spec.podCIDR) \(.status.addresses[] | select(.type == "InternalIP").address)"')
  while read -r name subnet _; do
    render cni.conflist "RANGES=[{\"subnet\": \"$subnet\"}]" 'ROUTES={"dst": "0.0.0.0/0"}' SYSCTLS= |
      sealed docker exec -i "$name" sh -c 'mkdir -p /etc/cni/net.d; cat >/etc/cni/net.d/10-lab.conflist'
    while read -r other subnet address; do
      [[ $other == "$name" ]] || sealed docker exec "$name" ip route add "$subnet" via "$address"
    done <<<"$nodes"
  done <<<"$nodes"
}
