//! Both kubelets measure the same pod under a known load. Values that change over time are compared with the cgroups'
//! values from before and after, never between the two kubelets.

use std::collections::{BTreeMap, BTreeSet};

use blackbox::{Daemon, Node, ObjectExt, Test, Throwaway, Value, eventually, lab, wait_for};

use crate::cgroup_stats::{self, Cgroup, CgroupStats};
use crate::support::{KubeletClient, get, get_json};

const MIB: f64 = 1024.0 * 1024.0;
const CPU_METRIC: &str = "cpu_usage_seconds_total";
/// Allows for rounding.
const CPU_SECONDS_TOLERANCE: f64 = 0.001;

/// 32 MiB of memory, 8 MiB in a volume, 4 MiB in its own layer, 1 MiB of log, and all the CPU that it may have.
const LOAD_POD_SPEC: &str = "
    volumes: [{name: disk, emptyDir: {}}, {name: memory, emptyDir: {medium: Memory}}]
    containers:
    - resources: {limits: {cpu: 50m, memory: 128Mi}}
      volumeMounts: [{name: disk, mountPath: /disk}, {name: memory, mountPath: /memory}]
      sh: |
        fill() { dd if=/dev/zero of=$1 bs=1M count=$2 conv=fsync 2>/dev/null; }
        fill /memory/f 32; fill /disk/f 8; fill /tmp/f 4; head -c 1048576 /dev/zero; echo done
        while :; do :; done";

/// What one kubelet reports.
struct Report {
    node: Value,
    pod: Value,
    /// The pod's series on the two endpoints, by their name and their labels.
    series: BTreeMap<String, f64>,
}

impl Report {
    /// Takes a report, and checks it against the load and the kernel.
    fn checked(node: &Node, pod: &Value, kubelet: Daemon) -> Self {
        let before = cgroup_stats::read(node, pod);
        if kubelet == Daemon::Upstream {
            // It answers 500 until cAdvisor has taken a first sample.
            eventually("a first summary", || {
                KubeletClient::admin()
                    .call(node, "GET", "/stats/summary")
                    .status
                    == 200
            });
        }
        let summary = wait_for("figures of the whole load", || {
            Some(get_json(node, "/stats/summary")).filter(has_whole_load)
        });
        // A kubelet may answer from an older sample. The pod is always busy, so its CPU time shows how old a sample is.
        let series = wait_for("a new sample", || {
            Some(series_of_the_load(node)).filter(|series| is_newer(series, &before))
        });
        let after = cgroup_stats::read(node, pod);

        let report = Self {
            node: summary["node"].clone(),
            pod: summary["pods"][0].clone(),
            series,
        };
        report.assert_matches_the_load(kubelet);
        report.assert_between(&before, &after, kubelet);
        report
    }

    fn assert_matches_the_load(&self, kubelet: Daemon) {
        // The 12 MiB of files count towards the working set only while the kernel keeps them active.
        let known = [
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
            let found = self
                .pod
                .pointer(pointer)
                .and_then(Value::as_f64)
                .expect(pointer);
            assert!(
                (found - expected).abs() <= margin,
                "{kubelet:?} {pointer}: {found} is not within {margin} of {expected}"
            );
        }
    }

    fn assert_between(&self, before: &CgroupStats, after: &CgroupStats, kubelet: Daemon) {
        let mut compared = BTreeSet::new();
        for (series, value) in &self.series {
            let key = key_of(series);
            let Some((key, first)) = before.iter().find(|(known, _)| **known == key) else {
                continue;
            };
            // The kernel charges memory in batches for each CPU.
            let margin = if key.1 == CPU_METRIC {
                CPU_SECONDS_TOLERANCE
            } else {
                2.0 * MIB
            };
            let range = first.min(after[key]) - margin..=first.max(after[key]) + margin;
            assert!(
                range.contains(value),
                "{kubelet:?} {series}: {value} is not in {range:?}"
            );
            compared.insert(key);
        }
        assert_eq!(compared, before.keys().collect(), "{kubelet:?}");
    }

    fn fields(&self) -> BTreeSet<String> {
        let mut paths = BTreeSet::new();
        collect_fields("node", &self.node, &mut paths);
        collect_fields("pod", &self.pod, &mut paths);
        paths
    }
}

/// Whether the summary shows all of the load. That takes a while, since disk usage is measured periodically and a short
/// CPU sample is uneven.
fn has_whole_load(summary: &Value) -> bool {
    let pod = &summary["pods"][0];
    let container = &pod["containers"][0];
    let exceeds =
        |bytes: &Value, mebibytes: f64| bytes.as_f64().is_some_and(|bytes| bytes > mebibytes * MIB);
    let rate = container["cpu"]["usageNanoCores"].as_f64();
    // `rootfs` and `imageFs` come from separate CRI calls, and the runtime may update its measurement between them. So
    // check both.
    exceeds(&container["rootfs"]["usedBytes"], 4.0)
        && exceeds(&summary["node"]["runtime"]["imageFs"]["usedBytes"], 4.0)
        && exceeds(&container["logs"]["usedBytes"], 1.0)
        && exceeds(&volume(pod, "disk")["usedBytes"], 8.0)
        && exceeds(&volume(pod, "memory")["usedBytes"], 31.9)
        && exceeds(&container["memory"]["workingSetBytes"], 32.0)
        && exceeds(&pod["memory"]["workingSetBytes"], 32.0)
        && rate.is_some_and(|rate| (30e6..70e6).contains(&rate))
}

fn series_of_the_load(node: &Node) -> BTreeMap<String, f64> {
    let pages = get(node, "/metrics/resource") + &get(node, "/metrics/cadvisor");
    let parse = |line: &str| {
        let (name, rest) = line.split_once("} ").expect("a series with labels");
        let value = rest.split(' ').next().and_then(|value| value.parse().ok());
        (format!("{name}}}"), value.expect("a value"))
    };
    pages
        .lines()
        .filter(|line| line.contains(r#"pod="load""#))
        .map(parse)
        .collect()
}

/// The cgroup that a series describes, and its name without the first word.
fn key_of(series: &str) -> (Cgroup, &str) {
    let (name, labels) = series.split_once('{').expect("a series with labels");
    let (scope, metric) = name.split_once('_').expect("a name of several words");
    let cgroup = if labels.contains(r#"container="main""#) {
        Cgroup::Container
    } else if scope == "pod" || labels.contains(r#"image="""#) {
        Cgroup::Pod
    } else {
        Cgroup::Sandbox
    };
    (cgroup, metric)
}

fn is_newer(series: &BTreeMap<String, f64>, before: &CgroupStats) -> bool {
    let times: Vec<_> = series
        .iter()
        .map(|(series, value)| (key_of(series), value))
        .filter(|((_, name), _)| *name == CPU_METRIC)
        .collect();
    // `/metrics/cadvisor` has three cgroups, and `/metrics/resource` has the pod and its container.
    times.len() >= 5
        && times.iter().all(|((cgroup, _), seconds)| {
            **seconds >= before[&(*cgroup, CPU_METRIC)] - CPU_SECONDS_TOLERANCE
        })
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
        _ => {
            paths.insert(path.to_owned());
        }
    }
}

#[test]
fn stats_have_upstreams_fields_and_match_the_cgroups() {
    let test = Test::new();
    let node = Throwaway::ready("volumeStatsAggPeriod: 2s");
    let pod = test.pod("load", node.spec(LOAD_POD_SPEC)).until_ready();
    eventually("the load to be written", || {
        node.sh("tail -c 5 /var/log/pods/*_load_*/main/0.log") == "done"
    });
    let first = Report::checked(&node, &pod, lab::kubelet());
    node.switch_kubelet(lab::kubelet().other());
    let second = Report::checked(&node, &pod, lab::kubelet().other());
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
    for (name, field) in [
        ("disk", "usedBytes"),
        ("disk", "inodesUsed"),
        ("memory", "usedBytes"),
        ("memory", "capacityBytes"),
    ] {
        assert!(
            volume(&ours.pod, name)[field].is_number(),
            "{field} of {name}"
        );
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
        assert!(ours.node.pointer(pointer).is_some(), "{pointer}");
        assert_eq!(
            ours.node.pointer(pointer),
            theirs.node.pointer(pointer),
            "{pointer}"
        );
    }
    compare_series(&ours.series, &theirs.series, node.has_crun());
}

/// Each of our series has upstream's name and labels, and the limits have upstream's values.
fn compare_series(ours: &BTreeMap<String, f64>, theirs: &BTreeMap<String, f64>, is_crun: bool) {
    assert!(ours.len() > 70, "{ours:?}");
    for (series, value) in ours {
        let expected = *theirs
            .get(series)
            .unwrap_or_else(|| panic!("upstream has no {series}"));
        if is_crun
            && series.starts_with("container_spec_memory_swap_limit")
            && expected == 0.0
            && *value > 0.0
        {
            // Upstream misses the limit of memory and swap, which only crun's child cgroup has.
            assert_eq!(*value, theirs[&series.replacen("_swap", "", 1)], "{series}");
        } else if series.starts_with("container_spec") {
            assert_eq!(*value, expected, "{series}");
        }
    }
}
