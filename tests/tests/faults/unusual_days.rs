//! Faults with an outcome of their own.

use blackbox::*;

#[test]
fn a_container_whose_shim_is_killed_runs_again() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    let pod = test.pod("victim", node.spec(""));
    pod.until_ready();
    node.sh("pkill -KILL -x containerd-shim");
    pod.until("another run", |pod| pod.restarts("main") == 1 && pod.is("Ready"));
    assert_eq!(node.sh("pgrep -cfx 'sleep 86400'"), "1");
}

#[test]
fn the_node_says_that_its_runtime_is_down() {
    let node = Throwaway::ready("");
    node.sh("systemctl stop containerd");
    node.until("the cause", |node| !node.is("Ready") && node.condition("Ready")["message"].text().contains("runtime"));
    node.sh("systemctl start containerd");
    node.until_ready();
}

#[test]
fn truncated_checkpoints_cost_no_pod() {
    let (test, node) = (Test::new(), Throwaway::running(Daemon::Ours, ""));
    let pod = test.pod("survivor", node.spec("containers: [{resources: {requests: {cpu: 10m}}}]"));
    let before = pod.until_ready();
    node.sh("systemctl stop kubelet; cd /var/lib/kubelet
        truncate --no-create --size 20 allocated_pods_state actuated_pods_state; systemctl start kubelet");
    test.pod("later", node.spec("")).until_ready();
    assert_eq!(test.kubectl(&["exec", "survivor", "--", "echo", "alive"]).ok(), "alive");
    assert_eq!(pod.get().container("main"), before.container("main"));
}

#[test]
fn a_deleted_node_comes_back_at_a_restart() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    api::delete("Node", "", &node.name, None);
    node.sh("systemctl restart kubelet");
    node.until_ready();
    test.pod("later", node.spec("")).until_ready();
}
