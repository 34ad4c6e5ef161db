//! Measures a kubelet with many probed pods: their start, its idle cost, and its restart.

use std::thread::sleep;
use std::time::Instant;

use blackbox::*;

use crate::kubelet::{probed_server_spec, ready_at, warm_node};
use crate::results::Results;
use crate::usage::{api_server_cpu_seconds, api_text};
use crate::{cri_baseline, idle};

fn burst_name(count: u32) -> String {
    format!("{count} pods at once, until all are Ready, s")
}

pub(crate) fn measure(kubelet: Daemon, count: u32, results: &mut Results) {
    let (test, node) = warm_node(kubelet);
    let subject = kubelet.as_str();
    let pods = burst(&test, &node, count, subject, results);
    idle::measure(&node, &format!("{count} probed pods"), subject, results);
    results.add(
        &format!("/stats/summary, {count} pods, s"),
        subject,
        (0..5).map(|_| summary_time(&node)),
    );

    let restarted = Instant::now();
    node.sh("systemctl restart kubelet");
    sleep(seconds(20));
    let went_unready = |pod: &&Pod| {
        pod.timeline()
            .iter()
            .any(|(at, pod)| *at > restarted && !pod.is("Ready"))
    };
    let unready = pods.iter().filter(went_unready).count();
    results.add(
        &format!("Of {count} pods, those that go unready at a restart"),
        subject,
        [unready as f64],
    );
    node.sh("systemctl stop kubelet");
    pods.iter().for_each(|pod| pod.delete_with_grace(0));
}

pub(crate) fn measure_cri_baseline(count: u32, results: &mut Results) {
    let (_test, node) = warm_node(Daemon::Ours);
    results.add(
        &burst_name(count),
        "floor",
        [cri_baseline::start_at_once(&node, count)],
    );
}

fn burst(test: &Test, node: &Node, count: u32, subject: &str, results: &mut Results) -> Vec<Pod> {
    let totals = || {
        [
            node.cpu_seconds("kubelet"),
            api_server_cpu_seconds(),
            idle::api_requests(node),
        ]
    };
    let spec = node
        .spec(probed_server_spec(["readinessProbe", "livenessProbe"]))
        .to_string();
    let before = totals();
    let begun = Instant::now();
    for number in 0..count {
        api::apply(&test.namespace, &pod_manifest(&format!("p{number}"), &spec));
    }
    let pods: Vec<_> = (0..count)
        .map(|number| test.pod_named(&format!("p{number}")))
        .collect();
    let waits: Vec<_> = pods
        .iter()
        .map(|pod| (ready_at(pod) - begun).as_secs_f64())
        .collect();
    results.add(
        &burst_name(count),
        subject,
        waits.iter().copied().reduce(f64::max),
    );
    results.add(
        &format!("{count} pods at once: each one's wait, s"),
        subject,
        waits,
    );
    // Events are sent at a limited rate.
    sleep(seconds(5));
    let names = [
        "the kubelet's CPU, s",
        "the API server's CPU, s",
        "API requests",
    ];
    for ((name, before), after) in names.into_iter().zip(before).zip(totals()) {
        results.add(
            &format!("{count} pods at once: {name}"),
            subject,
            [after - before],
        );
    }
    pods
}

fn summary_time(node: &Node) -> f64 {
    sleep(seconds(1));
    let asked = Instant::now();
    api_text(&format!("/api/v1/nodes/{}/proxy/stats/summary", node.name));
    asked.elapsed().as_secs_f64()
}
