//! Runs `netprobe.c` in pods.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{SystemTime, UNIX_EPOCH};

use blackbox::*;

/// The pod has the program as `/netprobe`, and its name as the label `app`.
pub(crate) fn netprobe_pod(test: &Test, node: &Node, name: &str, script: &str) -> Pod {
    if !node.exists("/var/netprobe") {
        let mut compiler = Command::new("gcc");
        let program = node.path_on_host("/var/netprobe");
        compiler.args(["-O2", "-static", "-xc", "-", "-o", &program]);
        run(&mut compiler, include_bytes!("netprobe.c")).ok();
    }
    let container = json!({"sh": script, "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
        "volumeMounts": [{"name": "v", "mountPath": "/netprobe"}]});
    let spec = json!({"metadata": {"labels": {"app": name}}, "containers": [container]});
    let spec = storage::with_volume("hostPath: {path: /var/netprobe}", spec);
    test.pod(name, node.spec(spec))
}

/// `via_service` and `direct` are the median time in `connect`, in microseconds.
pub(crate) struct ConnectStats {
    pub(crate) via_service: f64,
    pub(crate) direct: f64,
    pub(crate) requests_a_second: f64,
}

pub(crate) struct NetProbeClient<'a> {
    node: &'a Node,
    container: String,
}

impl<'a> NetProbeClient<'a> {
    pub(crate) fn start(test: &Test, node: &'a Node) -> Self {
        let pod = netprobe_pod(test, node, "client", IDLE_SCRIPT).until_ready();
        Self {
            node,
            container: pod.container_id("main").to_owned(),
        }
    }

    pub(crate) fn probe(&self, arguments: &str) -> Command {
        let mut command = self.node.command();
        let id = format!("--exec-id={}", fastrand::u64(..));
        command
            .args([
                "ctr",
                "-n",
                "k8s.io",
                "tasks",
                "exec",
                &id,
                &self.container,
                "/netprobe",
            ])
            .args(arguments.split(' '));
        command
    }

    /// None if a connection failed.
    pub(crate) fn connect(
        &self,
        times: u32,
        timeout_ms: u32,
        addresses: &str,
    ) -> Option<ConnectStats> {
        let output = run(
            &mut self.probe(&format!("rate {times} {timeout_ms} {addresses}")),
            b"\n",
        )
        .stdout;
        let mut numbers = output
            .split_whitespace()
            .map_while(|number| number.parse().ok());
        Some(ConnectStats {
            via_service: numbers.next()?,
            direct: numbers.next()?,
            requests_a_second: numbers.next()?,
        })
    }

    pub(crate) fn series(&self, addresses: &str) -> ConnectStats {
        let attempt = |number| {
            if number > 0 {
                eprintln!("a connection failed or took a second; repeating the series");
            }
            self.connect(3000, 900, addresses)
        };
        (0..3)
            .find_map(attempt)
            .expect("a series in which every connection works")
    }

    /// The seconds from `change`, which gives the Service a new backend, until a connection reaches that
    /// backend.
    pub(crate) fn time_change(&self, service: &str, backend: &str, change: impl FnOnce()) -> f64 {
        let mut waiting = self.probe(&format!("await {service} {backend}"));
        let mut waiting = waiting
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("the client");
        let mut lines = BufReader::new(waiting.stdout.take().expect("its output"))
            .lines()
            .map_while(Result::ok);
        writeln!(waiting.stdin.as_ref().expect("its input")).expect("the client to read");
        lines.next();
        sleep(seconds(3) / 2);
        let asked = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .expect("a clock")
            .as_secs_f64();
        change();
        let reached: f64 = lines
            .next()
            .and_then(|time| time.parse().ok())
            .expect("the new backend to answer");
        waiting.wait().expect("the client to end");
        reached - asked
    }
}
