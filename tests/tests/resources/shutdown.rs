//! A machine that is powered off stops its pods first.

use blackbox::*;

/// The node shares its kernel, so the last step of a shutdown does nothing there.
fn node_with(config: &str) -> Throwaway {
    let node = Throwaway::ready(config);
    node.write("/etc/systemd/system/poweroff.target", "[Unit]\nDescription=Nothing\n");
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
    let periods = [1000, 0].map(|priority| json!({"priority": priority, "shutdownGracePeriodSeconds": 30}));
    let (node, test) = (node_with(&json!({"shutdownGracePeriodByPodPriority": periods}).to_string()), Test::new());
    test.apply("{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: $NAMESPACE}, value: 1500}");
    let trial = ["run", "trial", "--image=none", "--dry-run=server", "--overrides"];
    let with_class = json!({"spec": {"priorityClassName": test.namespace}}).to_string();
    eventually("the class to be known", || test.kubectl(&[&trial[..], &[&with_class]].concat()).success);
    shutdown::power_off(&test, &node, &test.namespace);
}
