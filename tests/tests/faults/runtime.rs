//! Faults of containerd, its shims and runc.

use blackbox::*;

/// Waits for the process itself, since a container is reported as running just before its command starts.
fn until_process(node: &Node, command: &str) {
    eventually(command, || {
        node.try_sh(&format!("pgrep -fx '{command}'")).says_yes()
    });
}

#[test]
fn a_container_whose_shim_is_killed_runs_again() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let pod = test.pod("victim", node.spec(""));
    pod.until_ready();
    node.sh("pkill -KILL -x containerd-shim");
    pod.until("another run", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    until_process(&node, "sleep 86400");
    assert_eq!(node.sh("pgrep -cfx 'sleep 86400'"), "1");
}

#[test]
fn the_node_says_that_its_runtime_is_down_and_catches_up_after() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let steady = test.pod("steady", node.spec(""));
    let victim = test.pod(
        "victim",
        node.spec("containers: [{command: [sleep, '777']}]"),
    );
    let [before, _] = [&steady, &victim].map(Pod::until_ready);
    until_process(&node, "sleep 777");
    node.restore_devices_cgroups();
    node.sh("systemctl stop containerd; pkill -KILL -fx 'sleep 777'");
    node.until("the cause", |node| {
        !node.is("Ready")
            && node.condition("Ready")["message"]
                .text()
                .contains("runtime")
    });
    node.sh("systemctl start containerd");
    node.until_ready();
    victim.until("another run", |pod| {
        pod.restarts("main") == 1 && pod.is_running("main")
    });
    assert_eq!(
        steady.get().container("main")["state"],
        before.container("main")["state"]
    );
}

/// containerd 1.7 hands each event to only one of its subscribers.
#[test]
fn an_exit_whose_event_is_lost_is_found_by_a_relist() {
    let test = Test::new();
    let node = Throwaway::ready("");
    let subscribe = r"printf '\0\0\0\0\0' | curl -sN --data-binary @- --http2-prior-knowledge \
        --unix-socket /run/containerd/containerd.sock -H 'content-type: application/grpc' -H 'te: trailers' \
        http://localhost/runtime.v1.RuntimeService/GetContainerEvents";
    node.write(
        "/run/thieves",
        format!("for thief in 1 2 3; do {subscribe} >/run/stolen-$thief & done; wait"),
    );
    node.sh("systemd-run bash /run/thieves");
    let once = |number| {
        test.pod(
            &format!("try-{number}"),
            node.spec("{restartPolicy: Never, containers: [{command: [sleep, '777']}]}"),
        )
    };
    let was_stolen = |pod: Pod| {
        let id = pod.until_ready().container_id("main").to_owned();
        until_process(&node, "sleep 777");
        node.sh("pkill -KILL -fx 'sleep 777'");
        pod.until("its exit", |pod| pod.terminated("main").is_object());
        // The event's type, which is 2 for an exit, follows the ID.
        node.try_sh(&format!(r"grep -qaP '{id}\x10\x02' /run/stolen-*"))
            .says_yes()
    };
    assert!(
        (0..10).map(once).any(was_stolen),
        "no event of an exit was lost"
    );
}

fn wrap_runc(node: &Node, script: &str) {
    node.sh("mv /usr/sbin/runc /usr/sbin/real-runc");
    node.write("/usr/sbin/runc", script);
    node.sh("chmod +x /usr/sbin/runc");
}

/// Leaves the kubelet stopped, and a pod whose container has a task in the state CREATED. containerd leaves such a task
/// only if the start is cancelled just after the task is created. That is hard to time, so `ctr` creates one here while
/// runc refuses to start it.
fn leave_created_task(test: &Test, node: &Node) -> Pod {
    let runc = r#"#!/bin/sh
        case "$*" in
          *" create "*) if ! mkdir /run/sandbox-made && mkdir /run/held; then
            while pgrep -x kubelet >/dev/null; do sleep 0.1; done; sleep 1; exit 1
          fi ;;
          *" start "*) [ ! -e /run/no-starts ] || exit 1 ;;
        esac 2>/dev/null
        exec /usr/sbin/real-runc "$@""#;
    wrap_runc(node, runc);
    let pod = test.pod(
        "once",
        node.spec("{restartPolicy: Never, containers: [{sh: 'true'}]}"),
    );
    eventually("the container's start", || node.exists("/run/held"));
    node.sh("systemctl kill --kill-whom main --signal KILL kubelet; systemctl stop kubelet");
    eventually("that start to fail", || {
        node.journal("containerd").contains("context canceled")
    });
    let tasks = node.sh(r#"touch /run/no-starts; export CONTAINERD_NAMESPACE=k8s.io
        ctr tasks start --detach --null-io $(ctr containers list -q 'labels."io.kubernetes.container.name"==main') || true
        rm /run/no-starts; ctr tasks list"#);
    assert!(tasks.contains("CREATED"), "{tasks}");
    pod
}

#[test]
fn a_task_left_by_a_cancelled_start_does_not_block_its_pod() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let pod = leave_created_task(&test, &node);
    node.sh("systemctl start kubelet");
    let ended = pod.until("its one run", |pod| pod.phase() == "Succeeded");
    assert_eq!(ended.restarts("main"), 0);
    pod.delete();
    node.until_pods_cleaned_up(&[ended.uid()]);
}

#[test]
fn a_task_left_by_a_cancelled_start_is_removed_with_its_deleted_pod() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let pod = leave_created_task(&test, &node);
    let uid = pod.get().uid().to_owned();
    pod.delete_with_grace(0);
    node.sh("systemctl start kubelet");
    node.until_pods_cleaned_up(&[uid]);
}

/// Upstream's kubelet fails this test, so it always runs on ours.
#[test]
fn calls_that_time_out_and_yet_succeed_leave_one_of_each_container() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "runtimeRequestTimeout: 10s");
    // runc hangs for a while after its second `start`. The first is the sandbox's.
    let runc = r#"#!/bin/sh
        /usr/sbin/real-runc "$@" || exit
        case "$*" in *" start "*) if ! mkdir /run/sandbox-started && mkdir /run/lingered; then sleep 13; fi ;; esac 2>/dev/null"#;
    wrap_runc(&node, runc);
    let pod = test.pod("slow", node.spec("containers: [{command: [sleep, '777']}]"));
    pod.until_event("Failed", "deadline exceeded");
    let uid = pod.until_ready().uid().to_owned();
    until_process(&node, "sleep 777");
    holds_for(seconds(5), "one process", || {
        node.sh("pgrep -cfx 'sleep 777' || true") == "1"
    });
    pod.delete_with_grace(1);
    node.until_pods_cleaned_up(&[uid]);
}

#[test]
fn one_container_that_cannot_be_stopped_leaves_the_node_working() {
    let test = Test::new();
    let node = Throwaway::ready("runtimeRequestTimeout: 10s");
    let stuck = test.pod("stuck", node.spec("terminationGracePeriodSeconds: 1"));
    let uid = stuck.until_ready().uid().to_owned();
    let shim = node.sh("pgrep -x containerd-shim");
    node.sh(&format!("kill -STOP {shim}"));
    stuck.delete();
    stuck.until_event("FailedKillPod", "");
    test.pod("other", node.spec("")).until_ready();
    assert!(node.get().is("Ready") && stuck.get().is_object());
    node.sh(&format!("kill -CONT {shim}"));
    node.until_pods_cleaned_up(&[uid]);
}
