//! Restart policies and back-off.

use blackbox::*;

use crate::support::{LifecycleRecorder, call_runtime, run_once_pod, sandbox_id};

#[test]
fn the_restart_policy_decides_by_the_exit_code() {
    let test = Test::new();
    let cases = [
        ("Never", 0, Some("Succeeded")),
        ("Never", 3, Some("Failed")),
        ("OnFailure", 0, Some("Succeeded")),
        ("OnFailure", 3, None),
        ("Always", 0, None),
    ];
    let pods = cases.map(|(policy, code, _)| {
        let name = format!("{}-{code}", policy.to_lowercase());
        test.pod(
            &name,
            format!("{{restartPolicy: {policy}, containers: [{{sh: exit {code}}}]}}"),
        )
    });
    for (pod, (_, code, end)) in pods.iter().zip(cases) {
        if let Some(phase) = end {
            let ended = pod.until_phase(phase);
            assert_eq!(
                (
                    ended.restarts("main"),
                    &ended.terminated("main")["exitCode"]
                ),
                (0, &json!(code))
            );
            assert_eq!(
                ended.terminated("main")["reason"],
                if code == 0 { "Completed" } else { "Error" }
            );
        } else {
            let again = pod.until("a restart", |pod| pod.restarts("main") > 0);
            assert_eq!(again.phase(), "Running");
            assert_eq!(
                again.container("main")["lastState"]["terminated"]["exitCode"],
                code
            );
        }
    }
}

#[test]
fn a_pod_runs_until_its_last_container_ends() {
    let test = Test::new();
    let notes = LifecycleRecorder::new(&test);
    let pod = notes.pod(
        "pair",
        "{restartPolicy: Never, containers: [{name: quick, sh: exit 1}, {sh: gate go}]}",
    );
    let half = pod.until("one to end", |pod| {
        pod.terminated("quick").is_object() && pod.is_running("main")
    });
    assert_eq!((half.phase(), half.is("Ready")), ("Running", false));
    notes.open_gate("go");
    assert_eq!(pod.until_phase("Failed").terminated("main")["exitCode"], 0);
}

#[test]
fn a_second_restart_backs_off_for_ten_seconds() {
    let test = Test::new();
    let pod = test.pod("crasher", "containers: [{sh: exit 1}]");
    let run = |number: u64| {
        let ended =
            |pod: &Value| pod.restarts("main") == number && pod.terminated("main").is_object();
        let backing_off = |pod: &Value| {
            pod.restarts("main") == number && pod.waiting_reason("main") == "CrashLoopBackOff"
        };
        let version = pod.until_seen(&format!("the end of run {number}"), |pod| {
            ended(pod) || backing_off(pod)
        });
        version.container("main")[if ended(&version) {
            "state"
        } else {
            "lastState"
        }]["terminated"]
            .clone()
    };
    let pause = run(2)["startedAt"].time().as_second() - run(1)["finishedAt"].time().as_second();
    assert!(pause >= 9, "only {pause} s after the second run");
    let mut steps: Vec<_> = pod
        .history()
        .iter()
        .map(|pod| {
            pod.container("main")["state"]["waiting"]["message"]
                .text()
                .to_owned()
        })
        .collect();
    steps.retain(|message| !message.is_empty());
    assert!(
        steps
            .iter()
            .any(|message| message.starts_with("back-off 10s restarting failed container=main")),
        "{steps:?}"
    );
    pod.until_event("BackOff", "Back-off restarting failed container main");
}

#[test]
fn a_changed_image_restarts_that_container_only() {
    let test = Test::new();
    let pod = test.pod("edited", "containers: [{}, {name: other}]");
    let before = pod.until_ready();
    pod.patch("spec: {containers: [{name: main, image: 'busybox:1.35'}]}");
    let after = pod.until("a restart", |pod| {
        pod.restarts("main") == 1 && pod.is("Ready")
    });
    assert_eq!(after.container_id("other"), before.container_id("other"));
    assert_eq!(after["status"]["podIP"], before["status"]["podIP"]);
    assert_eq!(
        after.container("main")["lastState"]["terminated"]["containerID"],
        before.container("main")["containerID"]
    );
    pod.until_event("Killing", "Container main definition changed");
}

#[test]
fn a_command_that_cannot_start_is_reported() {
    let test = Test::new();
    let failed = run_once_pod(&test, "typo", "containers: [{command: [/no/such/program]}]")
        .until_phase("Failed");
    let end = failed.terminated("main");
    assert_eq!(
        (end["reason"].text(), &end["exitCode"]),
        ("StartError", &json!(128))
    );
    assert!(end["message"].text().contains("/no/such/program"));
}

#[test]
fn a_pod_that_never_restarts_fails_with_its_sandbox() {
    let test = Test::new();
    let pod = run_once_pod(&test, "once", "containers: [{command: [sleep, '9999']}]");
    let running = pod.until_ready();
    let node = pod.node();
    call_runtime(&node, "StopPodSandbox", &sandbox_id(&node, &running));
    assert_eq!(pod.until_phase("Failed").restarts("main"), 0);
}

const FILL_MEMORY: &str = "dd if=/dev/zero of=/dev/null bs=100M";
const OOM_CAUSE: &str = "main was killed for want of memory. Its memory limit is 24Mi";

fn pod_with_little_memory(test: &Test, node: &Node, name: &str, script: &str) -> Pod {
    let container = json!({"sh": script, "resources": {"limits": {"memory": "24Mi"}}});
    let spec = json!({"restartPolicy": "Never", "containers": [container]});
    test.pod(name, node.spec(spec))
}

#[test]
fn a_kill_for_want_of_memory_has_an_event_even_if_the_container_goes_on() {
    let test = Test::new();
    let node = Throwaway::ready("singleProcessOOMKill: true");
    let pod = |name, script: &str| pod_with_little_memory(&test, &node, name, script);
    let whole = pod("whole", &format!("sleep 1; exec {FILL_MEMORY}"));
    let child = pod("child", &format!("{FILL_MEMORY}; {IDLE_SCRIPT}"));
    whole.until_phase("Failed");
    upstream_kubelet_fails("it has no such event", || {
        whole.until_event("OOMKilled", &format!("Container {OOM_CAUSE}"));
        child.until_event("OOMKilled", &format!("A process of container {OOM_CAUSE}"));
    });
    assert!(child.get().is_running("main"));
}

#[test]
fn a_kill_that_the_runtime_misses_has_an_event() {
    let test = Test::new();
    let node = Throwaway::ready("singleProcessOOMKill: true");
    // Shims report a kill through this socket. containerd learns of an exit another way.
    node.sh("rm /run/containerd/containerd.sock.ttrpc");
    let pod = |name, script: &str| pod_with_little_memory(&test, &node, name, script);
    let unrelated = pod("unrelated", "sleep 3; exit 137");
    let whole = pod("whole", &format!("exec {FILL_MEMORY}"));
    let child = pod("child", &format!("{FILL_MEMORY}; exit 3"));
    for (pod, code) in [(&unrelated, 137), (&whole, 137), (&child, 3)] {
        assert_eq!(
            pod.until_phase("Failed").terminated("main")["exitCode"],
            code
        );
    }
    upstream_kubelet_fails("it has no such event", || {
        whole.until_event("OOMKilled", &format!("Container {OOM_CAUSE}"));
        child.until_event("OOMKilled", &format!("A process of container {OOM_CAUSE}"));
    });
    holds_for(seconds(3), "no event for another exit with 137", || {
        unrelated
            .events()
            .iter()
            .all(|event| event["reason"] != "OOMKilled")
    });
}
