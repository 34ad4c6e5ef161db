//! An hour of churn, over which the daemons must not grow. `MINUTES` shortens it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use blackbox::*;

const PODS_PER_MINUTE: u32 = 34;
const ENDPOINT_CHANGES_PER_POD: u32 = 10;

/// For each resource of the daemons: its name, its current value, and by how much it may grow.
fn resource_usage(node: &Node) -> Vec<(String, f64, f64)> {
    let kubelet = node.metrics();
    let proxy = node.sh("curl -s 127.0.0.1:10249/metrics");
    let mut resource_usage = Vec::new();
    for (unit, metrics) in [("kubelet", kubelet), ("kube-proxy", proxy)] {
        let descriptors = node.sh(&format!(
            "ls /proc/$(systemctl show -P MainPID {unit})/fd | wc -l"
        ));
        let tasks = metric_sum(&metrics, "go_goroutines");
        assert!(tasks > 0.0, "{unit} does not count its tasks");
        resource_usage.extend([
            (format!("{unit} tasks"), tasks, 5.0),
            (
                format!("{unit} heap in KiB"),
                node.proc_status_field(unit, "RssAnon"),
                2048.0,
            ),
            (
                format!("{unit} descriptors"),
                descriptors.parse().expect("a number"),
                8.0,
            ),
            (
                format!("{unit} series"),
                metrics.lines().count() as f64,
                40.0,
            ),
        ]);
    }
    resource_usage
}

#[test]
fn nothing_grows_under_churn() {
    let minutes: u32 =
        std::env::var("MINUTES").map_or(60, |value| value.parse().expect("a whole number"));
    let test = Test::new();
    let node = Throwaway::ready("");
    node.switch_proxy(lab::proxy(), "");
    test.apply(
        "{apiVersion: v1, kind: Service, metadata: {name: moving}, spec: {ports: [{port: 80}]}}",
    );
    let processes = || node.sh("systemctl show -P MainPID kubelet kube-proxy");
    let mut churn = PodChurn::new(&test, &node);
    let start = Instant::now();
    let before = processes();
    let mut samples = Vec::new();
    for round in 1..=minutes * PODS_PER_MINUTE {
        churn.add();
        for change in round * ENDPOINT_CHANGES_PER_POD..(round + 1) * ENDPOINT_CHANGES_PER_POD {
            test.apply(json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "ports": [{"port": 80}],
                "metadata": {"name": "moving", "labels": {"kubernetes.io/service-name": "moving"}},
                "endpoints": [{"addresses": [format!("10.245.{}.{}", change / 250 % 250, change % 250 + 1)]}],
            }));
        }
        churn.reap(3);
        if round % (minutes * PODS_PER_MINUTE / 6) == 0 {
            churn.reap(0);
            eventually("the node to be empty", || {
                node.sh("ls /var/lib/kubelet/pods").is_empty()
            });
            samples.push(resource_usage(&node));
            println!(
                "after {round} pods and {:.0?}: {:?}",
                start.elapsed(),
                samples.last()
            );
        }
        sleep(
            (start + Duration::from_secs(60) * round / PODS_PER_MINUTE)
                .saturating_duration_since(Instant::now()),
        );
    }
    println!("{} pods ran once each", churn.finish());
    assert_eq!(processes(), before);
    for ((name, first, allowance), (_, last, _)) in
        samples[0].iter().zip(&samples[samples.len() - 1])
    {
        assert!(
            last - first <= *allowance,
            "{name} went from {first} to {last}"
        );
    }
}
