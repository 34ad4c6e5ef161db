# shellcheck shell=bash
# A node that is a virtual machine, for what the host's kernel may lack: NFS, huge pages, AppArmor, IPVS, cgroup v2, a reboot.

MACHINE_ROOTFS=$ROOTFS-machine-4

build_machine_rootfs() {
  say "adding a kernel to the nodes' root filesystem (about three minutes)"
  cp -a "$ROOTFS" "$1"
  mkdir -p "$1/etc/initramfs-tools/conf.d"
  echo MODULES=list >"$1/etc/initramfs-tools/conf.d/lab"
  install_in "$1" 'apt-get install -y --no-install-recommends apparmor criu initramfs-tools ipset ipvsadm udev openssh-server nfs-kernel-server
    printf "%s\n" virtio_pci virtio_blk ext4 >>/etc/initramfs-tools/modules
    apt-get install -y --no-install-recommends linux-image-amd64
    systemctl enable systemd-networkd'
}

set_up_machine() {
  set_up
  install_packages e2fsprogs openssh-client qemu-system-x86
  once "$MACHINE_ROOTFS" build_machine_rootfs
}

# In a node's network namespace: gives up its addresses, and connects a guest's tap0 in their place.
bridge_to_guest() {
  ip addr flush eth0
  ip tuntap add tap0 mode tap
  ip link add br0 up type bridge
  ip link set eth0 master br0 up
  ip link set tap0 master br0 up
}

# make_disk NODE ROOT_FILESYSTEM: with the node's own files over it.
make_disk() {
  mkdir "$STATE/$1/root"
  # shellcheck disable=SC2016  # the inner shell expands these
  unshare --mount sh -ec 'mount -t overlay overlay -o "lowerdir=$0/files:$1" "$0/root"
    mkfs.ext4 -q -d "$0/root" "$0/disk" 8G' "$STATE/$1" "$2" >&2
}

# on_machine NODE COMMAND...: one connection is kept open, since each new one costs seconds under emulation.
on_machine() {
  local command=("${@:2}")
  hub ssh -q -F none -i "$STATE/$1/key" -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o BatchMode=yes \
    -o ConnectTimeout=60 -o ServerAliveInterval=20 -o ControlMaster=auto -o "ControlPath=$STATE/$1/ssh" \
    -o ControlPersist=60 "root@$(node_ip "$1")" "${command[@]@Q}"
}
