# shellcheck shell=bash
# The lab's two registries, and images made from local files.
# Nodes ask the open one for every registry's images. The other wants the user "lab" and the password "secret".

OPEN_REGISTRY=$HUB_IP:5000
PRIVATE_REGISTRY=$HUB_IP:5001

start_registries() {
  render registry.yaml "ADDRESS=$OPEN_REGISTRY" "FOLDER=$STATE/registry" >"$STATE/registry.yaml"
  render registry.yaml "ADDRESS=$PRIVATE_REGISTRY" "FOLDER=$STATE/private-registry" >"$STATE/private-registry.yaml"
  echo "auth: {htpasswd: {realm: lab, path: $LAB/templates/htpasswd}}" >>"$STATE/private-registry.yaml"
  daemon registry "$ROOTFS/usr/bin/docker-registry" serve "$STATE/registry.yaml"
  daemon private-registry "$ROOTFS/usr/bin/docker-registry" serve "$STATE/private-registry.yaml"
  await registry_request "http://$OPEN_REGISTRY/v2/"
  await registry_request "http://$PRIVATE_REGISTRY/v2/"
  push_image "$BASE_IMAGES/pause" '{"Entrypoint": ["/pause"]}' pause:3.10 pause:3.10.{1,2}
  push_image "$BASE_IMAGES/busybox" '{"Cmd": ["sh"]}' library/busybox:{latest,1.35,1.36}
}

registry_request() { hub curl -fsS -u lab:secret -o /dev/null "$@"; }

# describe FILE MEDIA_TYPE
describe() {
  printf '{"mediaType": "application/vnd.oci.image.%s", "digest": "%s", "size": %s}' "$2" "$(digest_of "$1")" "$(stat -c %s "$1")"
}

# push_blob REPOSITORY_URL FILE DIGEST
push_blob() {
  local upload
  if registry_request --head "$1/blobs/$3" 2>/dev/null; then return; fi
  upload=$(registry_request -X POST -D - "$1/blobs/uploads/" | sed -n 's/^location: \(.*\)\r/\1/Ip')
  registry_request -T "$2" "$upload&digest=$3"
}

MANIFEST_TYPE=application/vnd.oci.image.manifest.v1+json

digest_of() { echo "sha256:$(sha256sum <"$1" | cut -d' ' -f1)"; }

# write_image FOLDER CONFIG_JSON OUTPUT: its layer, config and manifest. The layer is not compressed, which saves time at both ends.
write_image() {
  local layer
  tar -C "$1" -cf "$3/layer" .
  layer=$(describe "$3/layer" layer.v1.tar)
  jq -n --argjson config "$2" --argjson layer "$layer" --arg arch "$ARCHITECTURE" \
    '{architecture: $arch, os: "linux", rootfs: {type: "layers", diff_ids: [$layer.digest]},
      config: ({Env: ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]} + $config)}' >"$3/config"
  printf '{"schemaVersion": 2, "mediaType": "%s", "config": %s, "layers": [%s]}' \
    "$MANIFEST_TYPE" "$(describe "$3/config" config.v1+json)" "$layer" >"$3/manifest"
}

# push_image FOLDER CONFIG_JSON NAME:TAG...
push_image() (
  scratch=$(mktemp -d -p "$STATE")
  trap 'rm -rf "$scratch"' EXIT
  write_image "$1" "$2" "$scratch"
  for image in "${@:3}"; do
    [[ $image == "$PRIVATE_REGISTRY"/* ]] || image=$OPEN_REGISTRY/$image
    path=${image#*/}
    url=http://${image%%/*}/v2/${path%:*}
    push_blob "$url" "$scratch/layer" "$(jq -r '.layers[0].digest' "$scratch/manifest")"
    push_blob "$url" "$scratch/config" "$(digest_of "$scratch/config")"
    registry_request -X PUT -H "Content-Type: $MANIFEST_TYPE" "$url/manifests/${path##*:}" --data-binary "@$scratch/manifest"
  done
)

# push_program BINARY NAME:TAG...: busybox, with the program as the entry point and the libraries that it needs.
push_program() (
  [[ -x $1 ]] || die "no program at $1"
  root=$(mktemp -d -p "$STATE")
  trap 'rm -rf "$root"' EXIT
  cp -a "$BASE_IMAGES/busybox/." "$root"
  install -D -t "$root/usr/local/bin" "$1"
  # The shell's list adds the loader, which ldd leaves out for a program that needs nothing else.
  for library in $(ldd "$1" /bin/sh 2>/dev/null | grep -oP '\s\K/\S+'); do install -D "$library" "$root$library"; done
  push_image "$root" "{\"Entrypoint\": [\"/usr/local/bin/${1##*/}\"]}" "${@:2}"
)

# The images that `kubeadm init` runs.
push_control_plane() {
  local program
  for program in kube-{apiserver,controller-manager,scheduler}; do
    push_program "$TOOLS/bin/$program" "$program:v$KUBERNETES"
  done
  push_program "$ROOTFS/usr/bin/etcd" etcd:lab
}
