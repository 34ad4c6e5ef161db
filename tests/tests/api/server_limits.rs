//! The server's limits and timeouts, which keep clients from starving the kubelet.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use blackbox::*;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::support::{BackgroundProcess, KubeletClient, get, kubelet_pid};

#[test]
fn a_client_that_is_silent_or_sends_huge_headers_is_dropped() {
    let _test = Test::new();
    let node = Node::named("node1");
    let is_served = |filler: usize| {
        let mut stream = node
            .in_netns(|| TcpStream::connect("127.0.0.1:10248"))
            .unwrap();
        let head = format!(
            "GET /healthz HTTP/1.1\r\nHost: a\r\nX-Filler: {}\r\n\r\n",
            "x".repeat(filler)
        );
        let mut reply = [0; 12];
        // The server may close the connection before all is written.
        stream
            .write_all(head.as_bytes())
            .and_then(|()| stream.read_exact(&mut reply))
            .is_ok()
            && &reply == b"HTTP/1.1 200"
    };
    assert_eq!([200 << 10, 4 << 20].map(is_served), [true, false]);
    upstream_kubelet_fails("it waits four hours for a handshake", || {
        let mut silent = TcpStream::connect((node.ip(), 10250)).unwrap();
        silent.set_read_timeout(Some(default_timeout())).unwrap();
        assert_eq!(silent.read(&mut [0]).ok(), Some(0));
    });
}

#[test]
fn connections_past_the_limit_wait_while_the_node_works() {
    let test = Test::new();
    let node = Throwaway::ready("");
    get(&node, "/healthz");
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let descriptors = node.path_on_host(&format!("/proc/{}/fd", kubelet_pid(&node)));
    let open = || std::fs::read_dir(&descriptors).unwrap().count();

    let connections: Vec<_> = (0..1500)
        .map(|_| TcpStream::connect((node.ip(), 10250)).unwrap())
        .collect();
    eventually("a thousand to be accepted", || open() > 1000);
    upstream_kubelet_fails("it accepts any number", || {
        holds_for(seconds(2), "the limit", || open() < 1200)
    });
    test.pod("meanwhile", node.spec("")).until_ready();
    drop(connections);
    assert_eq!(
        test.kubectl(&["exec", "meanwhile", "--", "echo", "served"])
            .ok(),
        "served"
    );
}

/// The idle timeout is under five seconds, since kubectl sends a ping that often.
#[test]
fn a_stream_is_closed_only_once_it_is_idle() {
    let test = Test::new();
    let node = Throwaway::ready("streamingConnectionIdleTimeout: 4s");
    test.pod("a", node.spec("")).until_ready();
    let script = "for line in $(seq 30); do echo $line; sleep 0.2; done; sleep 9999";
    let mut exec = BackgroundProcess::start(
        test.kubectl_command()
            .args(["exec", "--stdin", "a", "--", "sh", "-c", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped()),
    );
    let mut input = exec.0.stdin.take().unwrap();
    let mut lines = BufReader::new(exec.0.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    // Send input to keep the stream active until the shell has started. After that, its output alone must keep it open.
    let reader = std::thread::spawn(move || (lines.next(), lines));
    eventually("the first line", || {
        input.write_all(b"\n").unwrap();
        reader.is_finished()
    });
    let (first, mut rest) = reader.join().unwrap();
    assert_eq!(first.as_deref(), Some("1"));
    assert_eq!(rest.nth(28).as_deref(), Some("30"));
    upstream_kubelet_fails("it ignores the setting", || {
        eventually("the stream to be closed", || {
            exec.0.try_wait().unwrap().is_some()
        });
    });
}

#[test]
fn the_open_ports_have_no_debugging_and_count_no_path() {
    let _test = Test::new();
    let node = Throwaway::ready("{readOnlyPort: 10255, healthzBindAddress: 0.0.0.0}");
    get(&node, "/healthz");
    for port in [10248, 10255] {
        let status = |method, path| {
            KubeletClient::anonymous()
                .fetch(method, &format!("http://{}:{port}{path}", node.ip()))
                .status
        };
        let asked = [
            ("GET", "/healthz"),
            ("GET", "/debug/pprof/"),
            ("POST", "/checkpoint/a/b/c"),
            ("GET", "/made-up"),
        ];
        let answers = asked.map(|(method, path)| status(method, path));
        // Upstream's read-only port refuses the profiler as a disabled handler.
        assert!(
            matches!(answers, [200, 404 | 405, 404, 404]),
            "{answers:?} on {port}"
        );
    }
    assert!(!get(&node, "/metrics").contains("made-up"));
}
