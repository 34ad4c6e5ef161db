# shellcheck shell=bash disable=SC2154  # `run` gives its names
# The images that only the node suite needs.

# It pulls all of these at its start, and again after a test that removes images.
unused_images() {
  "$suite/bin/e2e.test" --list-images 2>/dev/null | grep -E '/(etcd|ipc-utils|node-perf/.*|perl):'
  echo gcr.io/cadvisor/cadvisor:v0.47.2 docker.io/nfvpe/sriov-device-plugin:v3.1 \
    registry.k8s.io/node-problem-detector/node-problem-detector:{v0.8.21,v1.34.0} \
    registry.k8s.io/e2e-test-images/busybox@sha256:a9155b13325b2abef48e71de77bb8ac015412a566829f621d06bfae5c699b1b9
}

# No registry can serve a stand-in under another image's digest, so the node gets the names, and may not collect them.
name_unused_images() {
  push_image "$BASE_IMAGES/busybox" '{"Cmd": ["sh"], "Labels": {"name": "unused"}}' unused:1
  # shellcheck disable=SC2016,SC2046  # the node's shell expands these, and each name is a word
  quietly on_node node1 sh -ec 'images="ctr --namespace k8s.io images"
    $images pull --plain-http "$0"
    $images label "$0" io.cri-containerd.pinned=pinned
    $images tag --force "$0" "$@"' "$OPEN_REGISTRY/unused:1" $(unused_images)
}

# The server is the kernel's, so it starts only on a virtual machine.
build_nfs_server() {
  local programs=(/usr/sbin/{exportfs,rpc.mountd,rpc.nfsd,rpcbind,rpcinfo}) file
  cp -a "$BASE_IMAGES/busybox" "$1"
  for file in "${programs[@]}" /etc/{netconfig,protocols,rpc,services} \
    $(chroot "$MACHINE_ROOTFS" ldd "${programs[@]}" | grep -oP '\s\K/\S+'); do
    chroot "$MACHINE_ROOTFS" cat "$file" | install -D /dev/stdin "$1$file"
  done
  install "$here/nfs-server" "$1/"
}

push_node_images() {
  local nfs plugin=e2e-test-images/sample-device-plugin:1.7
  nfs=$("$suite/bin/e2e.test" --list-images 2>/dev/null | grep -o 'e2e-test-images/volume/nfs:.*')
  if [[ ${NODE_KIND:-} == vm ]]; then
    once "$CACHE/nfs-server-1" build_nfs_server
    push_image "$CACHE/nfs-server-1" '{"Entrypoint": ["/nfs-server"]}' "$nfs"
  else
    push_image "$BASE_IMAGES/busybox" '{"Entrypoint": ["false"]}' "$nfs"
  fi
  if [[ -x ${LAB_RELEASE:-}/sampledeviceplugin ]]; then
    push_program "$LAB_RELEASE/sampledeviceplugin" "$plugin"
  else
    push_image "$BASE_IMAGES/busybox" '{"Entrypoint": ["false"]}' "$plugin"
  fi
  name_unused_images
}
