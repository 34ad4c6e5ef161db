//! Exec, attach, port-forward and what is built on them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use blackbox::{BUSYBOX_IMAGE, Node, ObjectExt, Test, Throwaway, eventually, http_get, run};

use crate::support::{BackgroundProcess, KubeletClient, kubelet_pid, temp_file_with};

/// Runs the check with a kubectl that speaks WebSocket, and one that speaks SPDY.
fn with_both_protocols(test: &Test, check: impl Fn(&dyn Fn(&[&str]) -> Command)) {
    for websockets in ["true", "false"] {
        println!("WebSocket: {websockets}");
        check(&|arguments| {
            let mut kubectl = test.kubectl_command();
            kubectl
                .args(arguments)
                .env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets);
            kubectl.env("KUBECTL_PORT_FORWARD_WEBSOCKETS", websockets);
            kubectl
        });
    }
}

#[test]
fn exec_carries_three_streams_and_the_exit_code() {
    let test = Test::new();
    test.pod("a", "").until_ready();
    with_both_protocols(&test, |kubectl| {
        let script = "tr a-z A-Z; echo 'two words' >&2; exit 3";
        let output = run(
            &mut kubectl(&["exec", "-i", "a", "--", "sh", "-c", script]),
            b"input",
        );
        assert_eq!((output.stdout.as_str(), output.success), ("INPUT", false));
        assert!(
            output.stderr.starts_with("two words\n") && output.stderr.contains("exit code 3"),
            "{output:?}"
        );
    });
}

#[test]
fn cp_moves_a_large_file_both_ways() {
    let test = Test::new();
    test.pod("a", "").until_ready();
    let content: String = std::iter::repeat_with(fastrand::alphanumeric)
        .take(3 << 20)
        .collect();
    with_both_protocols(&test, |kubectl| {
        let sent = temp_file_with(&content);
        let received = temp_file_with("");
        run(
            &mut kubectl(&["cp", &sent.path().to_string_lossy(), "a:/tmp/file"]),
            b"",
        )
        .ok();
        run(
            &mut kubectl(&["cp", "a:/tmp/file", &received.path().to_string_lossy()]),
            b"",
        )
        .ok();
        assert!(std::fs::read_to_string(received).unwrap() == content);
    });
}

#[test]
fn both_sides_of_a_stream_close_when_its_client_is_killed() {
    let test = Test::new();
    let node = Throwaway::ready("");
    test.pod("a", node.spec("containers: [{stdin: true}]"))
        .until_ready();
    let kubelet = kubelet_pid(&node);
    let connections_to_runtime = || {
        let open = node.sh("ss --tcp --processes --no-header state connected dst 127.0.0.1");
        open.matches(&format!("pid={kubelet},")).count()
    };
    with_both_protocols(&test, |kubectl| {
        for arguments in [&["exec", "a", "--", "sleep", "777"][..], &["attach", "a"]] {
            let client = BackgroundProcess::start(kubectl(arguments).stderr(Stdio::null()));
            eventually("a stream", || connections_to_runtime() == 1);
            if arguments[0] == "exec" {
                eventually("its command", || {
                    node.try_sh("pgrep -fx 'sleep 777'").says_yes()
                });
            }
            drop(client);
            eventually("its end", || connections_to_runtime() == 0);
            node.try_sh("pkill -fx 'sleep 777'");
        }
    });
}

#[test]
fn attach_reaches_the_main_process() {
    let test = Test::new();
    test.pod(
        "a",
        "containers: [{stdin: true, sh: 'while read line; do echo got $line; done'}]",
    )
    .until_ready();
    with_both_protocols(&test, |kubectl| {
        let mut attach = BackgroundProcess::start(
            kubectl(&["attach", "-qi", "a"])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        );
        writeln!(attach.0.stdin.as_ref().unwrap(), "hello").unwrap();
        assert_eq!(
            BufReader::new(attach.0.stdout.take().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap(),
            "got hello"
        );
    });
}

#[test]
fn port_forward_reaches_the_pod() {
    let test = Test::new();
    let pod = test.pod(
        "a",
        "containers: [{idle: 'echo inside >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp'}]",
    );
    eventually("the server to listen", || {
        pod.try_sh("main", "netstat -ltn | grep -q :80").success
    });
    with_both_protocols(&test, |kubectl| {
        let mut forward = BackgroundProcess::start(
            kubectl(&["port-forward", "--address=127.0.0.1", "a", ":80"]).stdout(Stdio::piped()),
        );
        let mut lines = BufReader::new(forward.0.stdout.take().unwrap()).lines();
        let announced = lines.next().unwrap().unwrap();
        let address = announced.split(' ').nth(2).unwrap().parse().unwrap();
        for _ in 0..2 {
            assert_eq!(http_get(address, "/").unwrap(), "inside\n");
        }
    });
}

#[test]
fn debug_attaches_to_an_ephemeral_container_beside_its_target() {
    let test = Test::new();
    test.pod("a", "").until_ready();
    let debug = [
        "debug",
        "a",
        "-qi",
        "--profile=general",
        "--image",
        BUSYBOX_IMAGE,
        "--target=main",
        "--",
        "sh",
    ];
    let mut kubectl = BackgroundProcess::start(
        test.kubectl_command()
            .args(debug)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()),
    );
    writeln!(kubectl.0.stdin.as_ref().unwrap(), "echo $(ps)").unwrap();
    let processes = BufReader::new(kubectl.0.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    assert!(processes.contains("sleep 86400"), "{processes}");
}

#[test]
fn run_returns_a_commands_output() {
    let test = Test::new();
    let pod = test.pod("a", "").until_ready();
    let call = |target: &str, query: &str| {
        KubeletClient::admin().call(
            &Node::named("node1"),
            "POST",
            &format!("/run/{}/{target}?{query}", test.namespace),
        )
    };
    assert_eq!(call("a/main", "cmd=echo+a+b").body, "a b\n");
    assert_eq!(
        call(&format!("a/{}/main", pod.uid()), "cmd=hostname").body,
        "a\n"
    );
    assert_eq!(
        [
            call("a/main", "cmd=false").status,
            call("b/main", "cmd=true").status
        ],
        [500, 404]
    );
}

/// kubectl speaks only version 5, so only a direct call shows that an older WebSocket passes through.
#[test]
fn a_websocket_with_a_terminal_passes_through_the_kubelet() {
    let test = Test::new();
    test.pod("a", "").until_ready();
    let key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==";
    let headers = [
        "Connection: Upgrade",
        "Upgrade: websocket",
        "Sec-WebSocket-Version: 13",
        key,
    ];
    let headers = headers.into_iter().chain([
        "Sec-WebSocket-Protocol: v4.channel.k8s.io",
        "Origin: http://lab",
    ]);
    let client = headers.fold(
        KubeletClient::admin().with(&["--http1.1", "--include"]),
        |client, header| client.with(&["-H", header]),
    );
    // The runtime drops the output of a terminal whose command ends at once.
    let path = format!(
        "/exec/{}/a/main?command=sh&command=-c&command=tty%3Bsleep+3&input=1&output=1&tty=1",
        test.namespace
    );
    let reply = client.call(&Node::named("node1"), "GET", &path);
    assert!(
        reply.status == 101 && reply.body.contains("/dev/pts/"),
        "{reply:?}"
    );
}
