//! Both kubelets measure the same pod under a known load.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;

use blackbox::{Daemon, Node, Test, Throwaway, Value, View, eventually, lab, seconds, wait_for};

use crate::support::{Caller, get, get_json};

const MIB: f64 = 1024.0 * 1024.0;

/// 32 MiB of memory, 8 MiB in a volume, 4 MiB in its own layer, 1 MiB of log, and all the CPU that it may have.
const LOAD: &str = "
    volumes: [{name: disk, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory}}]
    containers:
    - resources: {limits: {cpu: 50m, memory: 128Mi}}
      volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]
      readinessProbe: {exec: {command: [test, -e, /tmp/done]}, periodSeconds: 2, timeoutSeconds: 20}
      sh: |
        fill() { dd if=/dev/zero of=$1 bs=1M count=$2 conv=fsync 2>/dev/null; }
        fill /memory/f 32; fill /disk/f 8; fill /tmp/f 4; head -c 1048576 /dev/zero; touch /tmp/done
        while :; do :; done";

/// What one kubelet reports.
struct Report {
    node: Value,
    pod: Value,
    /// The pod's series on the two endpoints, by their name and their labels.
    series: BTreeMap<String, f64>,
}

impl Report {
    fn of(node: &Node, kubelet: Daemon) -> Self {
        if kubelet == Daemon::Upstream {
            // It answers 500 until cAdvisor has taken a first sample.
            eventually("a first summary", || {
                Caller::admin().call(node, "GET", "/stats/summary").status == 200
            });
        }
        let (summary, pod) = wait_for("figures of the whole load", || {
            let summary = summary_with_median_rate(node);
            let pod = summary["pods"][0].clone();
            let container = &pod["containers"][0];
            // The runtime may measure the layer between the two calls that give its size and the sum of all.
            let is_whole = number(&container["rootfs"]["usedBytes"]) > 4.0 * MIB
                && number(&summary["node"]["runtime"]["imageFs"]["usedBytes"]) > 4.0 * MIB
                && number(&volume(&pod, "disk")["usedBytes"]) > 8.0 * MIB
                && number(&container["cpu"]["usageNanoCores"]) > 30e6;
            is_whole.then_some((summary, pod))
        });
        let mut series = BTreeMap::new();
        for endpoint in ["resource", "cadvisor"] {
            for line in get(node, &format!("/metrics/{endpoint}"))
                .lines()
                .filter(|line| line.contains(r#"pod="load""#))
            {
                let (name, rest) = line.split_once("} ").expect("a series with labels");
                series.insert(
                    format!("{name}}}"),
                    rest.split(' ')
                        .next()
                        .and_then(|value| value.parse().ok())
                        .expect("a value"),
                );
            }
        }
        Self {
            node: summary["node"].clone(),
            pod,
            series,
        }
    }

    fn page_cache(&self) -> f64 {
        let caches = self
            .series
            .iter()
            .filter(|(series, _)| series.starts_with("container_memory_cache{"));
        caches.map(|(_, bytes)| *bytes).fold(0.0, f64::max)
    }

    fn fields(&self) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        collect_fields("node", &self.node, &mut paths);
        collect_fields("pod", &self.pod, &mut paths);
        paths
    }
}

/// Upstream's rate of CPU use spans only the time since anyone last asked, which may be less than a period of the limit.
fn summary_with_median_rate(node: &Node) -> Value {
    let mut summaries = [(); 5].map(|()| {
        sleep(seconds(1));
        get_json(node, "/stats/summary")
    });
    summaries.sort_by_key(|summary| {
        summary["pods"][0]["containers"][0]["cpu"]["usageNanoCores"].as_u64()
    });
    summaries[2].take()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

fn volume<'a>(pod: &'a Value, name: &str) -> &'a Value {
    pod["volume"]
        .items()
        .iter()
        .find(|volume| volume["name"] == name)
        .unwrap_or(&Value::Null)
}

fn collect_fields(path: &str, value: &Value, paths: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(name, field)| collect_fields(&format!("{path}.{name}"), field, paths)),
        Value::Array(items) => items
            .iter()
            .for_each(|item| collect_fields(path, item, paths)),
        _ => drop(paths.insert(path.to_owned())),
    }
}

#[track_caller]
fn assert_near(what: &str, found: f64, expected: f64, margin: f64) {
    assert!(
        (found - expected).abs() <= margin,
        "{what}: {found} is not within {margin} of {expected}"
    );
}

#[test]
fn the_same_fields_are_there_and_the_values_agree() {
    let (test, node) = (Test::new(), Throwaway::ready("volumeStatsAggPeriod: 2s"));
    test.pod("load", node.spec(LOAD)).until_ready();
    let mut first = Report::of(&node, lab::kubelet());
    node.switch_kubelet(lab::kubelet().other());
    let second = Report::of(&node, lab::kubelet().other());
    // The kernel may have reclaimed the files' pages in between. They do not come back, so one more reading will do.
    if first.page_cache() - second.page_cache() > 4.0 * MIB {
        node.switch_kubelet(lab::kubelet());
        first = Report::of(&node, lab::kubelet());
    }
    let (ours, theirs) = if lab::kubelet() == Daemon::Ours {
        (first, second)
    } else {
        (second, first)
    };

    assert_eq!(
        theirs
            .fields()
            .difference(&ours.fields())
            .collect::<Vec<_>>(),
        [""; 0]
    );
    let known = [
        ("/containers/0/cpu/usageNanoCores", 50e6, 20e6),
        ("/containers/0/rootfs/usedBytes", 4.0 * MIB, 0.2 * MIB),
        ("/containers/0/logs/usedBytes", MIB, 0.1 * MIB),
        ("/ephemeral-storage/usedBytes", 13.0 * MIB, 0.3 * MIB),
        (
            "/containers/0/memory/workingSetBytes",
            40.0 * MIB,
            12.0 * MIB,
        ),
        ("/memory/workingSetBytes", 40.0 * MIB, 12.0 * MIB),
    ];
    for (pointer, expected, margin) in known {
        for (whose, report) in [("ours", &ours), ("upstream's", &theirs)] {
            assert_near(
                &format!("{whose} {pointer}"),
                number(report.pod.pointer(pointer).unwrap()),
                expected,
                margin,
            );
        }
    }
    for (name, field) in [
        ("disk", "usedBytes"),
        ("disk", "inodesUsed"),
        ("memory", "usedBytes"),
        ("memory", "capacityBytes"),
    ] {
        assert_eq!(
            volume(&ours.pod, name)[field],
            volume(&theirs.pod, name)[field],
            "{field} of {name}"
        );
    }
    for pointer in [
        "/fs/capacityBytes",
        "/runtime/imageFs/usedBytes",
        "/rlimit/maxpid",
        "/network/name",
    ] {
        assert_eq!(
            ours.node.pointer(pointer),
            theirs.node.pointer(pointer),
            "{pointer}"
        );
    }
    compare_series(&ours.series, &theirs.series);
}

/// Each of our series has upstream's name and labels.
fn compare_series(ours: &BTreeMap<String, f64>, theirs: &BTreeMap<String, f64>) {
    assert!(ours.len() > 70, "{ours:?}");
    for (series, value) in ours {
        let expected = *theirs
            .get(series)
            .unwrap_or_else(|| panic!("upstream has no {series}"));
        let name = series.split('{').next().unwrap_or_default();
        if name.starts_with("container_spec") {
            assert_near(series, *value, expected, 0.0);
        } else if name.contains("_memory_") && !name.contains("pressure") {
            assert_near(series, *value, expected, 8.0 * MIB);
        } else if name.ends_with("cpu_usage_seconds_total") {
            // The pod runs on between the two readings, for two minutes at most.
            assert_near(series, *value, expected, 6.0);
        }
    }
}
