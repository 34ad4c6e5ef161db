# shellcheck shell=bash disable=SC2034,SC2154  # it shares names with `run`
# The end-to-end suite of the lab's own release. From the official downloads it has its real images. From the folder in
# LAB_RELEASE, which must also hold agnhost and nonewprivs, it has stand-ins.

suite=$CACHE/e2e-$KUBERNETES-2
NO_COLOR_FLAG=no-color

# The suite lists many more, which no conformance test of a node or a proxy uses.
needed_images() {
  "$suite/bin/e2e.test" --list-images 2>/dev/null | grep -vE 'invalid|authenticated' |
    grep -E '/(agnhost|busybox|httpd|kitten|nautilus|nginx|nonewprivs|nonroot|pause|[a-z-]*dnsutils|[a-z-]*dns-testing):' | sort -u
}

download_suite() {
  local image
  download_archive "https://dl.k8s.io/release/v$KUBERNETES/kubernetes-test-linux-$ARCHITECTURE.tar.gz" .sha256 \
    "$suite/bin" --strip-components=3 kubernetes/test/bin/{e2e.test,e2e_node.test,ginkgo}
  for image in $(needed_images); do
    mkdir -p "$suite/images/${image#*/}"
    quietly skopeo copy "docker://$image" "dir:$suite/images/${image#*/}"
  done
}

# Tests of pull secrets run agnhost as a registry, which serves the image pause:testing from this folder.
add_private_image() {
  local folder=$suite/image/var/registry/pause file digest
  mkdir "$suite/pause"
  write_image "$BASE_IMAGES/pause" '{"Entrypoint": ["/pause"]}' "$suite/pause"
  for file in blobs:layer blobs:config manifests:manifest; do
    digest=$(digest_of "$suite/pause/${file#*:}")
    install -Dm644 "$suite/pause/${file#*:}" "$folder/${file%:*}/sha256/${digest:7:2}/${digest:7}/data"
  done
  echo "$digest" >"$folder/manifests/testing"
}

build_suite() {
  mkdir -p "$suite/bin"
  if [[ -z ${LAB_RELEASE:-} ]]; then
    download_suite
    return
  fi
  cp "$LAB_RELEASE"/{e2e.test,e2e_node.test,ginkgo,agnhost,nonewprivs} "$suite/bin/"
  quietly openssl req -x509 -newkey rsa:2048 -nodes -days 3650 -subj /CN=localhost \
    -keyout "$suite/bin/localhost.key" -out "$suite/bin/localhost.crt"
  chmod 644 "$suite/bin/localhost.key"
  make_image
  add_private_image
  cp -a "$BASE_IMAGES/busybox" "$suite/busybox"
  gcc -static -Os -o "$suite/busybox/bin/nmeter" "$here/nmeter.c"
  cp "$suite/busybox/bin/nmeter" "$suite/image/usr/local/bin/"
  # The test of image volumes reads these.
  cp -a "$BASE_IMAGES/busybox" "$suite/kitten"
  echo '{"image": "kitten.jpg"}' >"$suite/kitten/data.json"
  echo 'NAME="Alpine Linux"' >"$suite/kitten/etc/os-release"
  chroot "$suite/image" sh -ec \
    'groupadd -g 50000 group-defined-in-image; useradd -u 1000 -G group-defined-in-image user-defined-in-image'
}

push_stand_in() {
  case ${1##*/} in
    # The label makes each tag another image, which tests of image updates need.
    agnhost:*) push_image "$suite/image" '{"Entrypoint": ["/agnhost"], "Cmd": ["pause"], "Labels": {"name": "'"$1"'"}}' "$1" ;;
    busybox:*) push_image "$suite/busybox" '{"Cmd": ["sh"]}' "$1" ;;
    kitten:*) push_image "$suite/kitten" '{"Cmd": ["sh"]}' "$1" ;;
    nonewprivs:*) push_image "$suite/image" '{"Cmd": ["nnp"]}' "$1" ;;
    nonroot:*) push_image "$BASE_IMAGES/busybox" '{"User": "1234", "Cmd": ["sh"]}' "$1" ;;
    pause:*) push_image "$BASE_IMAGES/pause" '{"Entrypoint": ["/pause"]}' "$1" ;;
    *dns*) push_image "$suite/image" '{"Cmd": ["bash"]}' "$1" ;;
    *) push_web_server "$1" ;;
  esac
}

push_images() {
  local image node
  # Tests of pull secrets start a registry there, which the lab's own must not stand in for.
  for node in $(<"$STATE/shared-nodes"); do
    render hosts.toml REGISTRY=localhost:5000 | put "$node" /etc/containerd/certs.d/localhost:5000/hosts.toml
  done
  if [[ ! -d $suite/images ]]; then
    start_guard
    push_image "$BASE_IMAGES/busybox" '{"Cmd": ["sh"]}' authenticated-image-pulling/alpine:3.7
  fi
  for image in $(needed_images); do
    if [[ -d $suite/images ]]; then
      quietly hub skopeo copy --dest-tls-verify=false "dir:$suite/images/${image#*/}" "docker://$OPEN_REGISTRY/${image#*/}"
    else
      push_stand_in "${image#*/}"
    fi
  done
}
