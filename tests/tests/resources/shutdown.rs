//! A machine that is powered off stops its pods first.

use blackbox::*;

/// The node shares its kernel, so the last step of a shutdown only waits there. If that step ended, logind
/// would cancel the shutdown, and the node could be Ready again before the test has looked.
fn node_with(config: &str) -> Throwaway {
    let node = Throwaway::ready(config);
    node.write(
        "/etc/systemd/system/poweroff.target",
        "[Unit]\nRequires=endless.service\nAfter=endless.service\n",
    );
    node.write(
        "/etc/systemd/system/endless.service",
        "[Service]\nType=oneshot\nExecStart=sleep infinity\n",
    );
    node.sh("systemctl daemon-reload");
    node
}

#[test]
fn pods_stop_gracefully_and_critical_ones_last() {
    let node = node_with("{shutdownGracePeriod: 60s, shutdownGracePeriodCriticalPods: 30s}");
    shutdown::power_off(&Test::new(), &node, "system-node-critical");
}

#[test]
fn pods_stop_in_the_order_of_the_configured_priorities() {
    shutdown::power_off_by_priority(&node_with(&shutdown::periods_by_priority(30)));
}
