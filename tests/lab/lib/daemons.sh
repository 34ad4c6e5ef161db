# shellcheck shell=bash
# Puts our kubelet and proxy, or upstream's, on a node.

# check_choice CHOICE PROGRAM
check_choice() {
  case $1:$2 in
    upstream:* | none:proxy-rs) ;;
    ours:*) [[ -x $OUR_DAEMONS/$2 ]] || die "$OUR_DAEMONS/$2 is missing: run 'cargo build --bin $2'" ;;
    *) die "'$1' is neither 'ours' nor 'upstream'" ;;
  esac
}

# install_program NODE CHOICE OUR_NAME UPSTREAM_NAME
install_program() {
  if [[ $2 == ours ]]; then
    put "$1" "/usr/bin/$4" 755 <"$OUR_DAEMONS/$3"
  else
    on_node "$1" ln -sf "/opt/lab/bin/$4" "/usr/bin/$4"
  fi
}

EMULATION_DROP_IN=/etc/systemd/system/kubelet.service.d/20-lab-release.conf

# Upstream's kubelet has no such flag, so it cannot go where the flags of both are.
emulation_drop_in() {
  sed "/^Environment/d; \$s/\$/ --emulated-version=$MINOR_VERSION/" \
    "$LAB/node/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf"
}

# install_kubelet NODE CHOICE: our unit goes in /etc, where it hides the one that kubeadm's packages bring.
install_kubelet() {
  install_program "$1" "$2" kubelet-rs kubelet
  on_node "$1" rm -rf /etc/systemd/system/kubelet.service{,.d}
  if [[ $2 == ours ]]; then
    (cd "$REPO/systemd" && tar -c kubelet.service*) | on_node "$1" tar -xC /etc/systemd/system
    [[ $KUBERNETES == "$DEFAULT_KUBERNETES" ]] || emulation_drop_in | put "$1" "$EMULATION_DROP_IN"
  fi
  on_node "$1" systemctl daemon-reload
}

copy_our_kubelet() { cp "$OUR_DAEMONS/kubelet-rs" "$1"; }

# preinstall_our_kubelet ROOT: the same for a node that has not booted. A build is large, so its nodes share one copy.
preinstall_our_kubelet() {
  local copy
  copy=$STATE/kubelet-rs-$(stat -c %i-%Y "$OUR_DAEMONS/kubelet-rs")
  once "$copy" copy_our_kubelet
  ln -f "$copy" "$1/usr/bin/kubelet"
  cp -r "$REPO"/systemd/kubelet.service* "$1/etc/systemd/system/"
  [[ $KUBERNETES == "$DEFAULT_KUBERNETES" ]] || emulation_drop_in | install -Dm644 /dev/stdin "$1$EMULATION_DROP_IN"
}

# switch_kubelet NODE CHOICE: the pods keep running.
switch_kubelet() {
  on_node "$1" systemctl stop kubelet
  install_kubelet "$1" "$2"
  on_node "$1" systemctl start kubelet || die "the kubelet did not start: $(on_node "$1" journalctl -u kubelet -n 30 -o cat)"
}

# switch_proxy NODE CHOICE [MODE]: the proxy that ran before removes its rules first, unless KEEP_RULES is set.
# With NO_START, the new one is only installed.
switch_proxy() {
  local mode=iptables
  [[ $2 != ours ]] || mode=ebpf
  if on_node "$1" test -e /etc/kubernetes/kube-proxy.yaml; then
    on_node "$1" systemctl stop kube-proxy
    # Upstream's also fails over rules that were never there.
    [[ -n ${KEEP_RULES:-} ]] || on_node "$1" kube-proxy --cleanup &>"$STATE/$1/cleanup.log" || true
  fi
  [[ $2 != none ]] || return 0
  install_program "$1" "$2" proxy-rs kube-proxy
  put "$1" /etc/kubernetes/proxy.conf 600 <"$STATE/conf/proxy.conf"
  render kube-proxy.yaml "MODE=${3:-$mode}" "POD_CIDRS=$POD_CIDRS" | put "$1" /etc/kubernetes/kube-proxy.yaml
  [[ -z ${NO_START:-} ]] || return 0
  on_node "$1" systemctl start kube-proxy
  (await on_node "$1" curl -fsk -m1 https://10.96.0.1/livez) ||
    die "the proxy does not serve: $(on_node "$1" journalctl -u kube-proxy -n 30 -o cat)"
}
