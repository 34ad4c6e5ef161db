//! A machine that is powered off stops its pods first.

use blackbox::*;

/// The node shares its kernel, so the last step of a shutdown does nothing there.
fn node_with(config: &str) -> Throwaway {
    let node = Throwaway::ready(config);
    node.write(
        "/etc/systemd/system/poweroff.target",
        "[Unit]\nDescription=Nothing\n",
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
