//! Device plugins, played by the Go program in `tests/plugin`.

use blackbox::widgets::{WIDGET, plugin_pod, until_widgets, user};
use blackbox::*;

fn widgets_after_a_crash(pod: &Pod) -> String {
    let restarts = pod.get().restarts("main");
    pod.try_sh("main", "kill 1");
    pod.until("another run", |pod| pod.restarts("main") > restarts && pod.running("main"));
    pod.sh("echo $WIDGETS")
}

#[test]
fn containers_get_the_healthy_devices_that_the_plugin_prefers() {
    widgets::check_allocation(&Throwaway::ready(""));
}

#[test]
fn a_pod_keeps_its_devices_through_a_new_plugin_and_a_switch_of_kubelet_both_ways() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    let plugin = widgets::offer(&test, &node);
    let early = user(&test, &node, "early", 1);
    assert_eq!(early.sh("echo $WIDGETS"), "c");
    let holder = user(&test, &node, "holder", 1);
    assert_eq!(holder.sh("echo $WIDGETS"), "b");
    early.delete();
    early.until_gone();
    plugin.delete();
    until_widgets(&node, "3", "0");
    let plugin = plugin_pod(&test, &node, "successor", &format!("[device, {WIDGET}]"), "Always");
    until_widgets(&node, "3", "3");

    for kubelet in [lab::kubelet().other(), lab::kubelet()] {
        let restarts = holder.get().restarts("main");
        node.switch_kubelet(kubelet);
        // Upstream fails a pod with devices whose container is down while it starts, so the crash must come later.
        test.pod(kubelet.as_str(), node.spec("")).until_ready();
        eventually("the plugin to register again", || node.exists("/var/lib/kubelet/device-plugins/widget.sock"));
        assert_eq!(holder.get().restarts("main"), restarts);
        assert_eq!(widgets_after_a_crash(&holder), "b");
    }
    assert!(!plugin.logs("main").contains("Allocate"), "{}", plugin.logs("main"));
}
