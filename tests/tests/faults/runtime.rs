//! Faults of containerd, its shims and runc.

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
fn the_node_says_that_its_runtime_is_down_and_catches_up_after() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    node.run_expendable_first_pod(&test);
    let steady = test.pod("steady", node.spec(""));
    let victim = test.pod("victim", node.spec("containers: [{command: [sleep, '777']}]"));
    let [before, _] = [&steady, &victim].map(Pod::until_ready);
    node.sh("systemctl stop containerd; pkill -KILL -fx 'sleep 777'");
    node.until("the cause", |node| !node.is("Ready") && node.condition("Ready")["message"].text().contains("runtime"));
    node.sh("systemctl start containerd");
    node.until_ready();
    victim.until("another run", |pod| pod.restarts("main") == 1 && pod.running("main"));
    assert_eq!(steady.get().container("main")["state"], before.container("main")["state"]);
}

/// containerd 1.7 hands each event to only one of its subscribers.
#[test]
fn an_exit_whose_event_is_lost_is_found_by_a_listing() {
    let (test, node) = (Test::new(), Throwaway::ready(""));
    let subscribe = r"printf '\0\0\0\0\0' | curl -sN --data-binary @- --http2-prior-knowledge \
        --unix-socket /run/containerd/containerd.sock -H 'content-type: application/grpc' -H 'te: trailers' \
        http://localhost/runtime.v1.RuntimeService/GetContainerEvents";
    node.write("/run/thieves", format!("for thief in 1 2 3; do {subscribe} >/run/stolen-$thief & done; wait"));
    node.sh("systemd-run bash /run/thieves");
    let once = |number| {
        test.pod(&format!("try-{number}"), node.spec("{restartPolicy: Never, containers: [{command: [sleep, '777']}]}"))
    };
    let was_stolen = |pod: Pod| {
        let id = pod.until_ready().container_id("main").to_owned();
        node.sh("pkill -KILL -fx 'sleep 777'");
        pod.within(seconds(20), "its exit", |pod| pod.terminated("main").is_object());
        // The event's type, which is 2 for an exit, follows the ID.
        node.try_sh(&format!(r"grep -qaP '{id}\x10\x02' /run/stolen-*")).success
    };
    assert!((0..10).map(once).any(was_stolen), "no event of an exit was lost");
}

/// Upstream fails it.
#[test]
fn calls_that_time_out_and_yet_succeed_leave_one_of_each_container() {
    let (test, node) = (Test::new(), Throwaway::running(Daemon::Ours, "runtimeRequestTimeout: 5s"));
    // runc lingers after its second start, which is the first after the sandbox's.
    let runc = r#"#!/bin/sh
        /usr/sbin/real-runc "$@" || exit
        case "$*" in *" start "*) if ! mkdir /run/sandbox-started && mkdir /run/lingered; then sleep 8; fi ;; esac 2>/dev/null"#;
    node.sh("mv /usr/sbin/runc /usr/sbin/real-runc");
    node.write("/usr/sbin/runc", runc);
    node.sh("chmod +x /usr/sbin/runc");
    let pod = test.pod("slow", node.spec("containers: [{command: [sleep, '777']}]"));
    pod.until_event("Failed", "deadline exceeded");
    let uid = pod.until_ready().uid().to_owned();
    holds_for(seconds(5), "one process", || node.sh("pgrep -cfx 'sleep 777' || true") == "1");
    pod.delete_with_grace(1);
    eventually("all that it had to go", || node.traces_of(std::slice::from_ref(&uid)).is_empty());
}

#[test]
fn one_container_that_cannot_be_stopped_leaves_the_node_working() {
    let (test, node) = (Test::new(), Throwaway::ready("runtimeRequestTimeout: 5s"));
    let stuck = test.pod("stuck", node.spec("terminationGracePeriodSeconds: 1"));
    let uid = stuck.until_ready().uid().to_owned();
    let shim = node.sh("pgrep -x containerd-shim");
    node.sh(&format!("kill -STOP {shim}"));
    stuck.delete();
    stuck.until_event("FailedKillPod", "");
    test.pod("other", node.spec("")).until_ready();
    assert!(node.get().is("Ready") && stuck.get().is_object());
    node.sh(&format!("kill -CONT {shim}"));
    eventually("all that it had to go", || node.traces_of(std::slice::from_ref(&uid)).is_empty());
}
