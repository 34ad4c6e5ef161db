//! What a kubelet costs while nothing changes.

use std::thread::sleep;
use std::time::Instant;

use blackbox::{Node, metric_sum, seconds};

use crate::results::Results;
use crate::usage::{
    api_connections, network_bytes, private_mebibytes, resident_mebibytes, unit_cpu_seconds,
};

pub(crate) fn api_requests(node: &Node) -> f64 {
    metric_sum(&node.metrics(), "rest_client_requests_total")
}

/// Measures for a minute, to include most of either kubelet's periodic work.
pub(crate) fn measure(node: &Node, load: &str, subject: &str, results: &mut Results) {
    let mut add = |name: &str, unit: &str, value| {
        results.add(&format!("{name}, {load}{unit}"), subject, [value])
    };
    let totals = || {
        [
            unit_cpu_seconds(node, "kubelet"),
            node.cpu_seconds("containerd"),
            network_bytes(node),
        ]
    };
    sleep(seconds(10));
    let requests = api_requests(node);
    let before = totals();
    let begun = Instant::now();
    sleep(seconds(60));
    let after = totals();
    let took = begun.elapsed().as_secs_f64();
    let [own, runtime, bytes] = [0, 1, 2].map(|total| (after[total] - before[total]) / took);
    add(
        "Private memory",
        ", MiB",
        private_mebibytes(node, "kubelet"),
    );
    add(
        "Resident memory",
        ", MiB",
        resident_mebibytes(node, "kubelet"),
    );
    add("CPU at rest", ", millicores", own * 1000.0);
    add("containerd's CPU at rest", ", millicores", runtime * 1000.0);
    add("API connections", "", api_connections(node, "kubelet"));
    add("API traffic at rest", ", bytes/s", bytes);
    add("API requests a minute", "", api_requests(node) - requests);
}
