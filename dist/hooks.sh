# shellcheck shell=sh
# What the .deb and the .rpm do to a node that runs their programs. `dist/build` puts this in their scripts.

is_switched() { [ -e /usr/local/lib/kubelet-rs/kubelet ]; }

has_proxy() { systemctl is-active --quiet proxy-rs 2>/dev/null; }

# rpm may run its scripts with no network, and these commands need the API server.
run_ours() { systemd-run --quiet --wait --pipe --collect /usr/bin/kubelet-rs "$1" </dev/null; }

# A failure stops the removal.
before_removal() {
  if has_proxy; then
    echo "proxy-rs serves this node's Services: start another proxy, and run 'systemctl disable --now proxy-rs'" >&2
    return 1
  fi
  if is_switched; then run_ours uninstall; fi
}

# Upgrades what already runs. A node that cannot be upgraded now is unharmed, and a failure here would block every later
# use of the package manager.
after_installation() {
  if has_proxy; then systemctl daemon-reload && systemctl restart --no-block proxy-rs; fi
  if is_switched && ! run_ours install; then
    echo "kubelet-rs: the node is still on the old version: run 'kubelet-rs install' when it can be upgraded" >&2
  fi
}
