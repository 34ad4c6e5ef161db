//! A machine that is powered off stops its pods first.

use blackbox::*;

#[test]
fn pods_stop_gracefully_and_critical_ones_last() {
    let node = Throwaway::ready("{shutdownGracePeriod: 60s, shutdownGracePeriodCriticalPods: 30s}");
    // The node shares its kernel, so the last step of a shutdown does nothing here.
    node.write("/etc/systemd/system/poweroff.target", "[Unit]\nDescription=Nothing\n");
    node.sh("systemctl daemon-reload");
    let test = Test::new();
    let slow = "containers: [{sh: 'trap \"sleep 2; exit 7\" TERM; touch /up; sleep 600 & wait', readinessProbe: {exec: {command: [ls, /up]}, periodSeconds: 1}}]";
    let ordinary = test.pod("ordinary", node.spec(slow));
    let critical = test.pod("critical", node.spec(format!("{{priorityClassName: system-node-critical, {slow}}}")));
    ordinary.until_ready();
    critical.until_ready();
    eventually("the kubelet's inhibitor", || node.sh("systemd-inhibit --list --mode=delay").contains("kubelet"));

    node.sh(
        "busctl call org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PowerOff b false",
    );
    node.until("it to say so", |node| node.condition("Ready")["message"].text().contains("node is shutting down"));
    let [first, last] = [ordinary, critical].map(|pod| {
        let ended =
            pod.until("its exit code", |pod| pod.phase() == "Failed" && pod.terminated("main")["exitCode"] == 7);
        assert_eq!(ended["status"]["reason"], "Terminated");
        ended.terminated("main")["finishedAt"].time()
    });
    assert!(first < last, "the critical pod ended at {last}, the other at {first}");
}
