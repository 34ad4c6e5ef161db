# shellcheck shell=bash
# An emulated arm64 node. It has Debian's kernel and containerd, our packages, and no systemd, which would boot for minutes.

ARM_ROOTFS=$CACHE/arm64-1

build_arm_rootfs() {
  local version
  say "fetching an arm64 system (about two minutes)"
  mkdir -p "$1"/usr/{bin,sbin,lib}
  ln -s usr/{bin,sbin,lib} "$1"
  "$REPO/dist/unpack-debian" "$1" trixie arm64 busybox-static containerd containernetworking-plugins iptables kmod \
    linux-image-arm64 netbase runc
  version=$(basename "$1"/usr/lib/modules/*)
  depmod --basedir "$1" "$version"
  ln -s "boot/vmlinuz-$version" "$1/kernel"
  build_arm_initramfs "$1" "$version"
}

# build_arm_initramfs ROOT KERNEL_VERSION: it loads the modules for the disk, and starts the node's init from there.
build_arm_initramfs() (
  mkdir -p "$1"/initramfs/{dev,root}
  cd "$1/initramfs" || exit
  cp "$1/usr/bin/busybox" .
  printf '#!/busybox sh\n/busybox mount -t devtmpfs dev /dev\n' >init
  for module in $(modprobe -d "$1" -S "$2" --show-depends -a virtio_pci virtio_blk crc32c_generic ext4 | awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
    xz --decompress --stdout "$module" >"${module##*/}.raw"
    echo "/busybox insmod /${module##*/}.raw" >>init
  done
  printf 'until /busybox mount -t ext4 /dev/vda /root; do /busybox sleep 1; done\nexec /busybox switch_root /root /init\n' >>init
  chmod +x init
  find . | busybox cpio -o -H newc >"$1/initrd" 2>/dev/null
)

# Debian 12's lacks the system call openat2.
fetch_qemu_user() { unpack_packages "$1" trixie download qemu-user; }

set_up_arm() {
  set_up
  install_packages e2fsprogs gcc-aarch64-linux-gnu kmod libc6-dev-arm64-cross qemu-system-arm xz-utils
  once "$CACHE/qemu-user" fetch_qemu_user
  once "$ARM_ROOTFS" build_arm_rootfs
}

push_arm_images() (
  mkdir -p "$STATE"/arm/{bin,tmp}
  cp "$ARM_ROOTFS/usr/bin/busybox" "$STATE/arm/bin/"
  for program in $("$CACHE/qemu-user/usr/bin/qemu-aarch64" "$STATE/arm/bin/busybox" --list | grep -vx busybox); do ln -sf busybox "$STATE/arm/bin/$program"; done
  aarch64-linux-gnu-gcc -static -Os -o "$STATE/arm/pause" "$LAB/pause.c"
  ARCHITECTURE=arm64 push_image "$STATE/arm" '{"Entrypoint": ["/pause"]}' pause:arm64
  ARCHITECTURE=arm64 push_image "$STATE/arm" '{"Cmd": ["sh"]}' library/busybox:arm64
)

write_arm_node_files() {
  local node=$1 files=$STATE/$1/files
  write_node_files "$node"
  rm -r "${files:?}"/{opt/cni,usr,etc/systemd}
  install "$LAB/templates/arm-init" "$files/init"
  echo "ADDRESS=$(node_ip "$node") GATEWAY=$HUB_IP" >"$files/etc/default/network"
  sed -i 's/pause:3.10/pause:arm64/; /SystemdCgroup/d; s|/opt/cni/bin|/usr/lib/cni|' "$files/etc/containerd/config.toml"
  tar -C "$files" -xzf "${BUILT%/*}"/dist/kubelet-rs_*_arm64.tar.gz
  cp "${BUILT%/*}/proxy-rs.oci.tar" "$files/"
  cp "$STATE/pki/ca.crt" "$files/etc/kubernetes/"
  hub kubeadm kubeconfig user --client-name "system:node:$node" --org system:nodes --config "$STATE/kubeadm.yaml" \
    >"$files/etc/kubernetes/kubelet.conf"
}

# Prints the node's name.
boot_arm_node() {
  local node
  [[ -e $ARM_ROOTFS.done ]] || die "the arm64 system is missing: run '$LAB/lab setup-arm'"
  node=$(claim_node_name)
  push_arm_images
  connect_node "$node"
  write_arm_node_files "$node"
  make_disk "$node" "$ARM_ROOTFS"
  nsenter --net="/run/netns/$HUB.$node" bash -ec "$(declare -f bridge_to_guest); bridge_to_guest"
  # This is the processor of a Raspberry Pi 4.
  setsid --fork nsenter --net="/run/netns/$HUB.$node" qemu-system-aarch64 -machine virt -accel tcg -cpu cortex-a72 -smp 2 -m 2G \
    -nographic -nodefaults -serial stdio -kernel "$ARM_ROOTFS/kernel" -initrd "$ARM_ROOTFS/initrd" -append 'quiet net.ifnames=0' \
    -drive "file=$STATE/$node/disk,format=raw,if=virtio,cache=unsafe" \
    -netdev tap,id=net,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=net,romfile= \
    </dev/null >"$STATE/$node/console.log" 2>&1
  echo "$node"
}
