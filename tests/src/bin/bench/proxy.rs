//! Each proxy's start, changes, memory and cost per connection. A Service has five endpoints unless told.

use std::iter::once;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, sleep};
use std::time::Instant;

use blackbox::*;

use crate::netprobe::{NetProbeClient, netprobe_pod};
use crate::results::Results;
use crate::usage::*;

/// One pod answers on all of these. They are the pod ranges of the lab's later nodes.
const BACKEND_RANGES: [&str; 3] = ["10.244.48.0/20", "10.244.64.0/18", "10.244.128.0/17"];
const SPARE_BACKENDS: Range<u32> = 50_000..53_000;
const PROXIES: [(Daemon, &str); 5] = [
    (Daemon::Upstream, "nftables"),
    (Daemon::Upstream, "iptables"),
    (Daemon::Ours, "iptables"),
    (Daemon::Ours, "nftables"),
    (Daemon::Ours, "ebpf"),
];

fn proxies() -> impl Iterator<Item = (Daemon, &'static str)> {
    PROXIES
        .into_iter()
        .filter(|(daemon, _)| crate::daemons().any(|wanted| wanted == *daemon))
}

fn frontend(index: u32) -> String {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + index).to_string()
}

/// The backend address with this index. It skips addresses that end in 255, since the last one of a range is for
/// broadcasts.
fn backend(index: u32) -> String {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 244, 48, 0).to_bits() + index + index / 255).to_string()
}

fn set_endpoints(index: u32, slice: u32, backends: impl Iterator<Item = u32>) {
    let endpoints = backends.map(|one| json!({"addresses": [backend(one)], "nodeName": "far"}));
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"name": "", "port": 80}],
        "metadata": {"name": format!("s{index}-{slice}"), "labels": {"kubernetes.io/service-name": format!("s{index}")}},
        "endpoints": endpoints.collect::<Vec<_>>(),
    });
    api::apply("default", &slice);
}

fn create_service(index: u32) {
    let metadata = json!({"name": format!("s{index}")});
    let spec = json!({"clusterIP": frontend(index), "ports": [{"port": 80}]});
    api::apply(
        "default",
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
    );
}

/// Creates Services until there are `count`. They are never deleted, so a later, larger run reuses them.
fn create_services(count: u32) {
    const CREATOR_THREADS: u32 = 4;
    static CREATED: AtomicU32 = AtomicU32::new(0);
    let known = CREATED.fetch_max(count, Ordering::Relaxed);
    let create = |index| {
        create_service(index);
        set_endpoints(index, 0, index * 5..index * 5 + 5);
    };
    thread::scope(|scope| {
        for first in 0..CREATOR_THREADS {
            let indices = (known + first..count).step_by(CREATOR_THREADS as usize);
            scope.spawn(move || indices.for_each(create));
        }
    });
}

fn serve_all_backends(test: &Test, node: &Node) {
    assert!(node.number() < 48, "too many parts for one lab");
    let addresses = BACKEND_RANGES.map(|range| format!("ip addr add {range} dev lo; "));
    let script = format!("{}exec /netprobe serve", addresses.concat());
    let server = netprobe_pod(test, node, "server", &script).ip();
    let device = format!("$(ip -o route get {server} | cut -d' ' -f3)");
    let routes =
        BACKEND_RANGES.map(|range| format!("ip route add {range} via {server} dev {device}"));
    node.sh(&routes.join("\n"));
}

pub(crate) fn many_services(count: u32, results: &mut Results) {
    create_services(count);
    let sample = (0..50)
        .map(|_| frontend(fastrand::u32(..count)))
        .collect::<Vec<_>>()
        .join(" ");
    let move_endpoint = |client: &NetProbeClient<'_>| {
        let index = fastrand::u32(..count);
        let target = fastrand::u32(SPARE_BACKENDS);
        client.time_change(&frontend(index), &backend(target), || {
            set_endpoints(index, 0, once(target))
        })
    };
    // Past that size, iptables would take hours.
    for proxy in proxies().filter(|(_, mode)| *mode != "iptables" || count <= 2000) {
        measure(
            proxy,
            "",
            &format!("{count} Services"),
            &sample,
            move_endpoint,
            results,
        );
    }
    let schedulers = std::env::var("SCHEDULERS").unwrap_or_default();
    for scheduler in schedulers.split_terminator(',') {
        let load = format!("{count} Services, {scheduler}");
        for proxy in [(Daemon::Ours, "nftables"), (Daemon::Ours, "ebpf")] {
            measure(proxy, scheduler, &load, &sample, move_endpoint, results);
        }
    }
}

/// Measures one Service with many endpoints, and then deletes it. Its slices hold a hundred endpoints each, as the
/// controller's do.
pub(crate) fn one_large_service(endpoints: u32, results: &mut Results) {
    let index = 50_000;
    let slices = endpoints.div_ceil(100);
    create_service(index);
    (0..slices).for_each(|slice| {
        set_endpoints(index, slice, slice * 100..endpoints.min(slice * 100 + 100))
    });
    // A connection would seldom reach one new endpoint among so many, so a small Service changes right after it.
    create_service(index + 1);
    let move_endpoint = |client: &NetProbeClient<'_>| {
        let target = fastrand::u32(SPARE_BACKENDS);
        client.time_change(&frontend(index + 1), &backend(target), || {
            set_endpoints(index, 0, (1..endpoints.min(100)).chain([target]));
            set_endpoints(index + 1, 0, once(target));
        })
    };
    for proxy in proxies() {
        measure(
            proxy,
            "",
            &format!("One Service of {endpoints} endpoints"),
            &frontend(index),
            move_endpoint,
            results,
        );
    }
    [index, index + 1]
        .into_iter()
        .for_each(|index| api::delete("Service", "default", &format!("s{index}"), None));
    for name in (0..slices)
        .map(|slice| format!("s{index}-{slice}"))
        .chain([format!("s{}-0", index + 1)])
    {
        api::delete("EndpointSlice", "default", &name, None);
    }
}

fn measure(
    (daemon, mode): (Daemon, &str),
    scheduler: &str,
    load: &str,
    frontends: &str,
    move_endpoint: impl Fn(&NetProbeClient<'_>) -> f64,
    results: &mut Results,
) {
    let test = Test::new();
    let node = Throwaway::ready("");
    serve_all_backends(&test, &node);
    let client = NetProbeClient::start(&test, &node);
    let subject = format!("{} {mode}", daemon.as_str());
    let mut add =
        |name: &str, samples: Vec<f64>| results.add(&format!("{load}: {name}"), &subject, samples);
    let mut switch = lab::command();
    run(
        switch
            .args(["proxy", &node.name, daemon.as_str(), mode])
            .env("NO_START", "1"),
        b"",
    )
    .ok();
    if !scheduler.is_empty() {
        let config = "/etc/kubernetes/kube-proxy.yaml";
        let fields = node.sh(&format!("cat {config}"));
        node.write(
            config,
            format!("{fields}\nipvs: {}\n", json!({"scheduler": scheduler})),
        );
    }

    let bytes = network_bytes(&node);
    let server_cpu = api_server_cpu_seconds();
    let begun = Instant::now();
    node.sh("systemctl start kube-proxy");
    while client.connect(50, 50, frontends).is_none() {
        assert!(
            begun.elapsed() < seconds(900),
            "the Services never answered"
        );
    }
    add("start to serving, s", vec![begun.elapsed().as_secs_f64()]);
    add(
        "API traffic of the start, MiB",
        vec![(network_bytes(&node) - bytes) / MEBIBYTE],
    );
    add(
        "the API server's CPU in the start, s",
        vec![api_server_cpu_seconds() - server_cpu],
    );
    // Attempts that came before the rules left conntrack entries without NAT, which a reused source port would hit.
    node.sh("conntrack -F");
    sleep(seconds(5));
    let series: Vec<_> = (0..5).map(|_| client.series(frontends)).collect();
    add(
        "a connection ÷ a direct one",
        series
            .iter()
            .map(|one| one.via_service / one.direct)
            .collect(),
    );
    add(
        "requests a second",
        series.iter().map(|one| one.requests_a_second).collect(),
    );
    add(
        "endpoint change to traffic, s",
        (0..7).map(|_| move_endpoint(&client)).collect(),
    );
    add(
        "private memory, MiB",
        vec![private_mebibytes(&node, "kube-proxy")],
    );
    add(
        "resident memory, MiB",
        vec![resident_mebibytes(&node, "kube-proxy")],
    );
    add(
        "kernel memory, MiB",
        vec![kernel_mebibytes(&node, "kube-proxy")],
    );
    add(
        "API connections",
        vec![api_connections(&node, "kube-proxy")],
    );
    let metrics = node.sh("curl -s 127.0.0.1:10249/metrics");
    add(
        "API requests since the start",
        vec![metric_sum(&metrics, "rest_client_requests_total")],
    );
}
