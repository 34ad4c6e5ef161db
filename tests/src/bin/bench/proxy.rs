//! Each proxy's start, changes, memory and cost per connection, with five endpoints a Service.

use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::thread::{self, sleep};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use blackbox::*;

use crate::figures::{Figures, resident_mebibytes};

/// One pod answers on all of these.
const BACKENDS: [&str; 4] = ["10.244.16.0/20", "10.244.32.0/19", "10.244.64.0/18", "10.244.128.0/17"];
const PROXIES: [(Daemon, &str); 5] = [
    (Daemon::Upstream, "nftables"),
    (Daemon::Upstream, "iptables"),
    (Daemon::Ours, "iptables"),
    (Daemon::Ours, "nftables"),
    (Daemon::Ours, "ebpf"),
];

fn frontend(index: u32) -> String {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + index).to_string()
}

fn backend(index: u32) -> String {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 244, 16, 0).to_bits() + index).to_string()
}

fn set_endpoints(index: u32, backends: impl Iterator<Item = u32>) {
    let (name, endpoints) =
        (format!("s{index}"), backends.map(|one| json!({"addresses": [backend(one)], "nodeName": "far"})));
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"name": "", "port": 80}],
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}}, "endpoints": endpoints.collect::<Vec<_>>(),
    });
    api::apply("default", &slice);
}

/// They stay, for a larger run to build on.
fn create_services(count: u32) {
    let create = |index| {
        let spec = json!({"clusterIP": frontend(index), "ports": [{"port": 80}]});
        api::apply(
            "default",
            &json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": format!("s{index}")}, "spec": spec}),
        );
        set_endpoints(index, index * 5..index * 5 + 5);
    };
    thread::scope(|scope| {
        (0..4).for_each(|first| drop(scope.spawn(move || (first..count).step_by(4).for_each(create))))
    });
}

struct Client<'a> {
    node: &'a Node,
    container: String,
}

impl<'a> Client<'a> {
    fn start(test: &Test, node: &'a Node) -> Self {
        let mut compiler = Command::new("gcc");
        compiler.args(["-O2", "-static", "-xc", "-", "-o", &node.path("/var/netprobe")]);
        run(&mut compiler, include_bytes!("netprobe.c")).ok();
        let pod = |name, script: String| {
            let container = json!({"sh": script, "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
                "volumeMounts": [{"name": "v", "mountPath": "/netprobe"}]});
            test.pod(
                name,
                node.spec(storage::mounting("hostPath: {path: /var/netprobe}", json!({"containers": [container]}))),
            )
        };
        let addresses = BACKENDS.map(|range| format!("ip addr add {range} dev lo; ")).concat();
        let server = pod("server", format!("{addresses}exec /netprobe serve")).ip();
        let device = format!("$(ip -o route get {server} | cut -d' ' -f3)");
        node.sh(&BACKENDS.map(|range| format!("ip route add {range} via {server} dev {device}")).join("\n"));
        Self { node, container: pod("client", IDLE.into()).until_ready().container_id("main").to_owned() }
    }

    fn probe(&self, arguments: &str) -> Command {
        let (mut command, id) = (self.node.command(), format!("--exec-id={}", fastrand::u64(..)));
        command
            .args(["ctr", "-n", "k8s.io", "tasks", "exec", &id, &self.container, "/netprobe"])
            .args(arguments.split(' '));
        command
    }

    /// The median time in `connect`, in microseconds. None if a connection failed.
    fn connect(&self, times: u32, addresses: &str) -> Option<f64> {
        run(&mut self.probe(&format!("rate {times} {addresses}")), b"").stdout.trim().parse().ok()
    }

    /// The seconds from asking for a new backend to a connection that reaches it.
    fn move_endpoint(&self, index: u32) -> f64 {
        let target = fastrand::u32(55000..60000);
        let mut waiting = self.probe(&format!("await {} {}", frontend(index), backend(target)));
        let mut waiting = waiting.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("the client");
        let mut lines = BufReader::new(waiting.stdout.take().expect("its output")).lines().map_while(Result::ok);
        lines.next();
        sleep(seconds(3) / 2);
        let asked = SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock").as_secs_f64();
        set_endpoints(index, std::iter::once(target));
        let reached: f64 = lines.next().and_then(|time| time.parse().ok()).expect("the new backend to answer");
        waiting.wait().expect("the client to end");
        reached - asked
    }
}

pub(crate) fn all(count: u32, figures: &mut Figures) {
    create_services(count);
    // Past that size, iptables would take hours.
    for (daemon, mode) in PROXIES.into_iter().filter(|(_, mode)| *mode != "iptables" || count <= 2000) {
        let (test, node) = (Test::new(), Throwaway::ready(""));
        let (client, who) = (Client::start(&test, &node), format!("{} {mode}", daemon.as_str()));
        let mut add = |name: &str, samples: Vec<f64>| figures.add(&format!("{count} Services: {name}"), &who, samples);
        let sample = (0..50).map(|_| frontend(fastrand::u32(..count))).collect::<Vec<_>>().join(" ");
        let mut switch = lab::command();
        run(switch.args(["proxy", &node.name, daemon.as_str(), mode]).env("NO_START", "1"), b"").ok();

        let begun = Instant::now();
        node.sh("systemctl start kube-proxy");
        while client.connect(50, &sample).is_none() {
            assert!(begun.elapsed() < seconds(900), "the Services never answered");
        }
        add("start to serving, s", vec![begun.elapsed().as_secs_f64()]);
        sleep(seconds(5));
        let connect = |addresses: &str| {
            let series = |attempt| {
                if attempt > 0 {
                    eprintln!("{who}: a connection failed or took a second; repeating the series");
                }
                client.connect(3000, addresses)
            };
            (0..3).find_map(series).expect("a series in which every connection works")
        };
        add("a connection ÷ a direct one", (0..5).map(|_| connect(&sample) / connect(&backend(0))).collect());
        add("endpoint change to traffic, s", (0..7).map(|_| client.move_endpoint(fastrand::u32(..count))).collect());
        add("resident memory, MiB", vec![resident_mebibytes(&node, "kube-proxy")]);
    }
}
