# shellcheck shell=bash
# Fills the cache: Kubernetes' binaries, a node's root filesystem, and the files of the base images.

HELM=3.19.0
COREDNS=1.12.1
CNI_PLUGINS=1.7.1

# once FOLDER FUNCTION: has the function fill the folder, unless an earlier call ran to its end.
once() {
  [[ ! -e $1.done ]] || return 0
  (
    flock --nonblock 9 || { say "waiting for another set-up of $1" && flock 9; }
    [[ ! -e $1.done ]] || exit 0
    rm -rf --one-file-system "$1"
    "$2" "$1"
    touch "$1.done"
  ) 9>"$1.lock"
}

# download URL CHECKSUM_SUFFIX FILE
download() {
  local sum
  say "downloading $1"
  curl -fsSL --retry 3 -o "$3" "$1" || die "cannot download $1"
  sum=$(curl -fsSL --retry 3 "$1$2") || die "cannot download $1$2"
  sha256sum --check --status <<<"${sum%% *}  $3" || die "$1 does not match its checksum"
}

# download_archive URL CHECKSUM_SUFFIX FOLDER [TAR_ARGUMENT...]
download_archive() {
  download "$1" "$2" "$3/archive"
  tar -xzf "$3/archive" -C "$3" "${@:4}"
  rm "$3/archive"
}

# fetch_release FOLDER PROGRAM URL_PREFIX: for a release whose checksums are all in one file.
fetch_release() {
  local url
  url=${3}_linux_$(dpkg --print-architecture).tar.gz
  mkdir -p "$1/bin"
  curl -fsSL --retry 3 -o "$1/${url##*/}" "$url" || die "cannot download $url"
  curl -fsSL --retry 3 "${3}_checksums.txt" | env -C "$1" sha256sum --check --status --ignore-missing ||
    die "$url does not match its checksum"
  tar -C "$1/bin" -xzf "$1/${url##*/}" "$2"
}

PROGRAMS=(kube-{apiserver,controller-manager,scheduler,proxy} kubelet kubeadm kubectl)

# fetch_programs FOLDER: Kubernetes' own, from the folder in LAB_RELEASE or else from the official downloads.
fetch_programs() {
  local program
  for program in "${PROGRAMS[@]}"; do
    rm -f "$1/$program"
    if [[ -n ${LAB_RELEASE:-} ]]; then
      cp "$LAB_RELEASE/$program" "$1/"
    else
      download "https://dl.k8s.io/release/v$KUBERNETES/bin/linux/$ARCHITECTURE/$program" .sha256 "$1/$program"
      chmod +x "$1/$program"
    fi
  done
}

tools_from_releases() {
  local arch=$ARCHITECTURE
  mkdir -p "$1"/{bin,lib/cni}
  fetch_programs "$1/bin"
  download_archive "https://get.helm.sh/helm-v$HELM-linux-$arch.tar.gz" .sha256sum \
    "$1/bin" --strip-components=1 "linux-$arch/helm"
  download_archive "https://github.com/coredns/coredns/releases/download/v$COREDNS/coredns_${COREDNS}_linux_$arch.tgz" \
    .sha256 "$1/bin"
  download_archive \
    "https://github.com/containernetworking/plugins/releases/download/v$CNI_PLUGINS/cni-plugins-linux-$arch-v$CNI_PLUGINS.tgz" \
    .sha256 "$1/lib/cni"
}

fetch_tools() {
  if command -v micromamba >/dev/null; then
    say "installing Kubernetes $DEFAULT_KUBERNETES from conda-forge (about a minute)"
    quietly micromamba create -y -p "$1" -c conda-forge \
      kubernetes-{server,node,client}="$DEFAULT_KUBERNETES" kubernetes-helm coredns cni-plugins
    # conda-forge has nothing newer.
    [[ $KUBERNETES == "$DEFAULT_KUBERNETES" ]] || fetch_programs "$1/bin"
  else
    tools_from_releases "$1"
  fi
}

# bootstrap_debian FOLDER PACKAGE,...
bootstrap_debian() {
  # In a mount namespace of its own, an interrupted run leaves nothing mounted.
  unshare --mount debootstrap --variant=minbase --include="$2" trixie "$1" 2>&1 | tee "$1.log" |
    sed -un -E 's/^I: ((Resolving dependencies of base|Installing core|Unpacking the base|Configuring the base).*)/lab:   \1/p' >&2 ||
    die "debootstrap failed: $(tail -n 5 "$1.log")"
  rm -rf "$1"/var/{cache/apt/*,lib/apt/lists/*} "$1"/usr/share/{doc,locale,man}
}

# install_in ROOT SCRIPT: runs a script that installs packages in a root filesystem. No service starts.
install_in() {
  printf '#!/bin/sh\nexit 101\n' >"$1/usr/sbin/policy-rc.d"
  chmod +x "$1/usr/sbin/policy-rc.d"
  # shellcheck disable=SC2016  # the inner shell expands these
  quietly unshare --mount sh -ec 'mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"
    for file in hosts resolv.conf; do touch "$0/etc/$file"; mount --bind "/etc/$file" "$0/etc/$file"; done
    exec env DEBIAN_FRONTEND=noninteractive chroot "$0" sh -ec "apt-get update; $1; apt-get clean"' "$1" "$2"
}

# unpack_packages FOLDER RELEASE APT_ARGUMENT...: unpacks what that apt command fetches from a release of Debian, which
# leaves out what the nodes have. None of the packages' scripts runs, so no service starts.
unpack_packages() (
  apt=(apt-get -o "Dir::Etc::SourceList=$1/apt/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::Etc::TrustedParts=$ROOTFS/etc/apt/trusted.gpg.d" -o "Dir::State::Status=$ROOTFS/var/lib/dpkg/status"
    -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt" -o "Dir::Cache::Archives=$1/apt" -o APT::Sandbox::User=root)
  mkdir -p "$1"/apt/{lists/,}partial
  cd "$1/apt" || exit
  sed "s/ trixie / $2 /" "$ROOTFS/etc/apt/sources.list" >sources.list
  quietly "${apt[@]}" update
  quietly "${apt[@]}" -y --download-only --no-install-recommends "${@:3}"
  for archive in *.deb; do dpkg-deb -x "$archive" "$1"; done
  rm -rf "$1/apt"
)

build_rootfs() {
  say "building the nodes' root filesystem (about two minutes)"
  bootstrap_debian "$1" "$(paste -sd, "$LAB/node-packages.txt")"
}

build_base_images() {
  mkdir -p "$1"/{pause,busybox/{bin,etc,tmp,root,var/run}}
  gcc -static -Os -o "$1/pause/pause" "$LAB/pause.c"
  cp /bin/busybox "$1/busybox/bin/"
  chroot "$1/busybox" /bin/busybox --install /bin
  chmod 1777 "$1/busybox/tmp"
  printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n' >"$1/busybox/etc/passwd"
  printf 'root:x:0:\nnogroup:x:65534:\n' >"$1/busybox/etc/group"
}

# Unpacked and not installed, which would start it as a service.
fetch_prometheus() (
  mkdir -p "$1" && cd "$1" || exit
  apt-get download prometheus &>/dev/null || { quietly apt-get update && quietly apt-get download prometheus; }
  dpkg-deb --extract prometheus_*.deb .
)

fetch_traefik() {
  if command -v micromamba >/dev/null; then
    quietly micromamba create -y -p "$1" -c conda-forge traefik=3
  else
    fetch_release "$1" traefik https://github.com/traefik/traefik/releases/download/v3.5.3/traefik_v3.5.3
  fi
}

set_up() {
  need_root
  install_packages busybox-static ca-certificates curl debian-archive-keyring debootstrap gcc iproute2 jq libc6-dev \
    procps skopeo util-linux
  mkdir -p "$CACHE"
  once "$TOOLS" fetch_tools
  once "$ROOTFS" build_rootfs
  once "$BASE_IMAGES" build_base_images
  once "$PROMETHEUS" fetch_prometheus
}

check_kernel() {
  unshare --net --mount --pid --cgroup --fork true || die "cannot make namespaces: run on a machine, or in a privileged container"
  unshare --net ip link add probe type veth peer name peer || die "the kernel lacks veth"
  unshare --net ip link add probe type bridge || die "the kernel lacks bridges"
  [[ $(stat -fc %T /var/tmp) != overlayfs ]] || die "/var/tmp is an overlay, which cannot hold the nodes' own overlays"
}
