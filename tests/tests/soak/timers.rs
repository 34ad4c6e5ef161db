//! Timers that no setting can shorten.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use blackbox::*;

#[test]
fn a_run_of_ten_minutes_resets_the_back_off() {
    let test = Test::new();
    let script = "echo >>/v/runs; if [ $(wc -l </v/runs) = 4 ]; then sleep 610; fi; exit 1";
    let pod = test.pod(
        "recovered",
        storage::with_volume("emptyDir: {}", json!({"containers": [{"sh": script}]})),
    );
    pod.within(seconds(900), "two runs after the long one", |pod| {
        pod.restarts("main") == 5
    });
    let run = |number: u64| {
        let ends = |pod: &Value| {
            pod.restarts("main") == number && pod.container("main")["lastState"] != json!({})
        };
        let id = pod
            .until_seen("the run", |pod| ends(pod) && pod.was_created("main"))
            .container("main")["containerID"]
            .clone();
        let state = |pod: &Value| {
            let mut states = ["state", "lastState"]
                .into_iter()
                .map(|state| &pod.container("main")[state]["terminated"]);
            states.find(|end| end["containerID"] == id).cloned()
        };
        state(&pod.until_seen("its end", |pod| state(pod).is_some())).expect("it was seen")
    };
    let pause_after = |number| {
        run(number + 1)["startedAt"]
            .time()
            .duration_since(run(number)["finishedAt"].time())
    };
    // Without the reset, the last two pauses would be 40 and 80 seconds.
    let pauses = [2, 3, 4].map(|number| pause_after(number).as_secs());
    assert!(matches!(pauses, [19..39, 0..9, 9..39]), "{pauses:?}");
}

#[test]
fn an_image_is_removed_once_it_has_been_unused_for_the_maximum_age() {
    garbage_collection::check_maximum_image_age(&Throwaway::ready(""));
}

#[test]
fn an_idle_connection_is_closed_after_ninety_seconds() {
    let mut stream = Node::named("node1")
        .in_netns(|| TcpStream::connect("127.0.0.1:10248"))
        .unwrap();
    stream.set_read_timeout(Some(seconds(120))).unwrap();
    stream
        .write_all(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
        .unwrap();
    let asked = Instant::now();
    let mut reply = String::new();
    upstream_kubelet_fails("its health port has no such limit", || {
        assert!(stream.read_to_string(&mut reply).is_ok())
    });
    assert!(
        reply.starts_with("HTTP/1.1 200") && asked.elapsed() >= seconds(89),
        "{reply}"
    );
}

/// strace blocks only the main thread. The others go on serving, so only the watchdog can notice.
#[test]
fn systemd_restarts_a_kubelet_whose_main_loop_is_stuck() {
    let test = Test::new();
    let node = Throwaway::with_kubelet(Daemon::Ours, "");
    let pod = test.pod("survivor", node.spec(""));
    let before = pod.until_ready();
    let process = || node.sh("systemctl show -P MainPID kubelet");
    let stuck = process();
    holds_for(seconds(70), "a sound kubelet to stay", || {
        process() == stuck
    });
    node.sh(&format!(
        "systemd-run --unit hold strace -p {stuck} -e inject=all:delay_enter=75s"
    ));
    eventually("the watchdog", || {
        node.journal("kubelet").contains("Watchdog timeout")
    });
    test.pod("later", node.spec("")).until_ready();
    assert_ne!(process(), stuck);
    assert_eq!(pod.get().container("main"), before.container("main"));
}
