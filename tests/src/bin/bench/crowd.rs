//! A kubelet with many probed pods: their start, its cost at rest, and its restart.

use std::thread::sleep;
use std::time::Instant;

use blackbox::*;

use crate::figures::Figures;
use crate::kubelet::{ready_at, serving, warm_node};
use crate::usage::{api_server_cpu_seconds, api_text};
use crate::{floor, rest};

fn burst_name(count: u32) -> String {
    format!("{count} pods at once, until all are Ready, s")
}

pub(crate) fn measure(kubelet: Daemon, count: u32, figures: &mut Figures) {
    let (test, node) = warm_node(kubelet);
    let who = kubelet.as_str();
    let pods = burst(&test, &node, count, who, figures);
    rest::measure(&node, &format!("{count} probed pods"), who, figures);
    figures.add(
        &format!("/stats/summary, {count} pods, s"),
        who,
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
    figures.add(
        &format!("Of {count} pods, those that go unready at a restart"),
        who,
        [unready as f64],
    );
    node.sh("systemctl stop kubelet");
    pods.iter().for_each(|pod| pod.delete_with_grace(0));
}

pub(crate) fn measure_floor(count: u32, figures: &mut Figures) {
    let (_test, node) = warm_node(Daemon::Ours);
    figures.add(
        &burst_name(count),
        "floor",
        [floor::start_at_once(&node, count)],
    );
}

fn burst(test: &Test, node: &Node, count: u32, who: &str, figures: &mut Figures) -> Vec<Pod> {
    let totals = || {
        [
            node.cpu_seconds("kubelet"),
            api_server_cpu_seconds(),
            rest::api_requests(node),
        ]
    };
    let spec = node
        .spec(serving(["readinessProbe", "livenessProbe"]))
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
    figures.add(
        &burst_name(count),
        who,
        waits.iter().copied().reduce(f64::max),
    );
    figures.add(
        &format!("{count} pods at once: each one's wait, s"),
        who,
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
        figures.add(
            &format!("{count} pods at once: {name}"),
            who,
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
