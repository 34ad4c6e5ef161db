//! Reads the facts of a side's pods.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use blackbox::{ObjectExt, Value, api, json};
use regex::Regex;
use walkdir::WalkDir;

use crate::facts::{FactCollector, Facts, canonical};
use crate::side::{Side, pod_name};

/// The limits of a cgroup, in v1 and in v2.
const CGROUP_FILES: &str = "cpu.shares cpu.cfs_quota_us cpu.cfs_period_us cpu.weight cpu.max memory.limit_in_bytes \
    memory.memsw.limit_in_bytes memory.max memory.swap.max memory.oom.group pids.max";

const EVENT_BURST: u64 = 25;

/// Events that depend on timing under either kubelet: a busy API server may not know a new pod yet, a probe may hit a
/// stopping container, and an ephemeral container may die with its target before it is told to stop.
static RACY_EVENTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"pod "case-\d+" not found|no relationship found|failed to sync \w+ cache|failed to exec in|Stopping container debugger"#)
        .expect("a pattern")
});

/// On a busy machine, runc gives up freezing a container on cgroup v1, a shim drops its connection, or a probe times out.
static OVERLOAD_EVENTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("unable to freeze|ttrpc: closed|context deadline exceeded").expect("a pattern")
});

/// All pods of one side, from one list request.
pub(crate) struct Snapshot<'a> {
    side: &'a Side<'a>,
    names: Vec<(String, &'static str)>,
    pods: HashMap<String, Value>,
}

/// The side's events and on-node state, which take longer to read than a [`Snapshot`].
pub(crate) struct NodeDetails {
    events: Vec<Value>,
    mounts: String,
    cgroups: String,
    log_links: String,
    driver_calls: String,
}

impl<'a> Snapshot<'a> {
    pub(crate) fn of(side: &'a Side<'a>) -> Self {
        let pods = api::list("Pod", &side.test.namespace, "");
        let names = vec![
            (side.test.namespace.clone(), "NAMESPACE"),
            (side.node.name.clone(), "NODE"),
            (side.node.ip().to_string(), "NODE_IP"),
            (side.node.ip6().to_string(), "NODE_IP"),
        ];
        Self {
            side,
            names,
            pods: pods
                .into_iter()
                .map(|pod| (pod.name().to_owned(), pod))
                .collect(),
        }
    }

    /// The case's pod, or null once it is deleted.
    pub(crate) fn pod(&self, number: usize) -> &Value {
        self.pods.get(&pod_name(number)).unwrap_or(&Value::Null)
    }

    pub(crate) fn status(&self, number: usize) -> Facts {
        let mut collector = FactCollector::new(&self.names);
        collector.add_tree("status", &self.pod(number)["status"]);
        collector.facts
    }

    pub(crate) fn details(&self) -> NodeDetails {
        let node = self.side.node;
        let files = CGROUP_FILES.replace(' ', " -o -name ");
        let limits = format!(
            r"cd /sys/fs/cgroup; find . -path '*-pod*' \( -name {files} \) -exec grep -H . {{}} +"
        );
        NodeDetails {
            events: api::list("Event", &self.side.test.namespace, ""),
            mounts: node.sh("cat /proc/self/mounts"),
            // A cgroup may go while it is read.
            cgroups: node.try_sh(&limits).stdout,
            log_links: node
                .try_sh(r"find /var/log/containers -type l -printf '%f %l\n'")
                .stdout,
            driver_calls: node.sh(&format!("cat {}/calls", self.side.driver.directory)),
        }
    }

    /// Whether the pod has reached the event burst limit. Past it, timing decides which events a kubelet drops.
    pub(crate) fn may_lack_events(&self, number: usize, details: &NodeDetails) -> bool {
        let uid = self.side.uid(number);
        let events = details
            .events
            .iter()
            .filter(|event| event["involvedObject"]["uid"] == *uid);
        events
            .filter_map(|event| event["count"].as_u64())
            .sum::<u64>()
            >= EVENT_BURST
    }

    /// Whether the machine's load failed a call or a probe of this pod, which causes a retry or a restart on one side
    /// only.
    pub(crate) fn hit_overload(&self, number: usize, details: &NodeDetails) -> bool {
        let uid = self.side.uid(number);
        details.events.iter().any(|event| {
            event["involvedObject"]["uid"] == *uid
                && OVERLOAD_EVENTS.is_match(event["message"].text())
        })
    }

    /// Keeps the pod, its events and the kubelet's lines about it, since a rare difference may not come again.
    pub(crate) fn save_evidence(&self, number: usize, details: &NodeDetails) -> PathBuf {
        let side = self.side;
        let uid = self.side.uid(number);
        let name = pod_name(number);
        let mut lines = vec![self.pod(number).to_string()];
        let events = details.events.iter();
        lines.extend(
            events
                .filter(|event| event["involvedObject"]["uid"] == *uid)
                .map(Value::to_string),
        );
        let log = format!(
            "journalctl -o short-iso-precise -u kubelet -u containerd | grep -F -e {name} -e {uid}"
        );
        lines.push(side.node.try_sh(&log).stdout);
        let path = std::env::temp_dir().join(format!("{}-{name}.txt", side.test.namespace));
        fs::write(&path, lines.join("\n")).expect("room for the evidence");
        path
    }

    pub(crate) fn all_facts(&self, number: usize, details: &NodeDetails) -> Facts {
        let side = self.side;
        let uid = self.side.uid(number);
        let name = pod_name(number);
        let mut collector = FactCollector::new(&self.names);
        collector.facts = self.status(number);
        add_events(&mut collector, &uid, &details.events);
        add_driver_calls(&mut collector, [&uid, &name], &details.driver_calls);
        let requests = side
            .probe_server
            .with_record(&side.pod_key(number), |record| json!(record.requests));
        collector.add_tree("request", &requests);

        let mut instances = side.runtime.containers(&uid);
        instances.extend(
            side.runtime
                .sandbox(&uid)
                .map(|sandbox| ("SANDBOX".into(), sandbox)),
        );
        let mut cgroups = details.cgroups.clone();
        for (name, instance) in &instances {
            collector.add_tree(&format!("runtime[{name}]"), &instance.config);
            collector.add(
                &format!("runtime[{name}].running"),
                &instance.is_running.to_string(),
            );
            cgroups = cgroups.replace(&instance.id, name);
        }
        let limits = cgroups
            .lines()
            .filter(|line| line.contains(&uid.replace('-', "_")));
        for (file, value) in limits.filter_map(|line| line.rsplit_once(':')) {
            collector.add(&format!("cgroup {file}"), value);
        }

        for mount in details.mounts.lines().filter(|line| line.contains(&uid)) {
            if let [_, point, kind, options, ..] = mount.split(' ').collect::<Vec<_>>()[..] {
                // A bind mount from the node's overlay root lists the overlay's directories, which differ between
                // nodes.
                let options = options.split(",lowerdir").next().unwrap_or_default();
                collector.add(&format!("mount {point}"), &format!("{kind} {options}"));
            }
        }
        // Compare only the latest run's logs, since each kubelet garbage-collects older ones at its own time.
        let latest_logs: Vec<_> = instances
            .values()
            .filter_map(|instance| instance.config["log_path"].as_str())
            .collect();
        let is_outdated = |path: &str| {
            path.contains(".log")
                && !latest_logs.is_empty()
                && !latest_logs.iter().any(|latest| path.contains(latest))
        };
        let links = details.log_links.lines().filter(|line| line.contains(&uid));
        for (link, target) in links
            .filter_map(|line| line.split_once(' '))
            .filter(|(_, target)| !is_outdated(target))
        {
            collector.add(&format!("link {link}"), target);
        }
        add_files(
            &mut collector,
            "file",
            &side
                .node
                .path_on_host(&format!("/var/lib/kubelet/pods/{uid}")),
        );
        let logs = format!("/var/log/pods/{}_{name}_{uid}", side.test.namespace);
        add_files(&mut collector, "log", &side.node.path_on_host(&logs));
        collector
            .facts
            .retain(|path, _| !(path.starts_with("log /") && is_outdated(path)));
        collector.facts
    }
}

/// How often an event came is a matter of timing, and is left out.
fn add_events(collector: &mut FactCollector<'_>, uid: &str, events: &[Value]) {
    let of_pod = events
        .iter()
        .filter(|event| event["involvedObject"]["uid"] == uid);
    for event in of_pod.filter(|event| !RACY_EVENTS.is_match(event["message"].text())) {
        let path = format!(
            "event {} {} {}",
            event["type"].text(),
            event["reason"].text(),
            event["involvedObject"]["fieldPath"].text()
        );
        collector.add(path.trim_end(), event["message"].text());
    }
}

fn add_driver_calls(collector: &mut FactCollector<'_>, pod_identifiers: [&str; 2], calls: &str) {
    let about_pod = calls
        .lines()
        .filter(|line| pod_identifiers.iter().any(|mark| line.contains(mark)));
    for call in about_pod.filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        collector.add_tree(
            &format!("call[{}]", call["method"].text()),
            &call["request"],
        );
    }
}

/// Adds the mode, owner and content of each file under `root`. Files that disappear meanwhile are skipped.
fn add_files(collector: &mut FactCollector<'_>, label: &str, root: &str) {
    let mut entries = WalkDir::new(root).into_iter();
    while let Some(entry) = entries.next() {
        let Ok(entry) = entry else { continue };
        let Ok(metadata) = entry.path().symlink_metadata() else {
            continue;
        };
        let path = entry
            .path()
            .strip_prefix(root)
            .expect("a path under the root");
        // Skip subPath mounts, whose files are already compared in their volume.
        if metadata.is_dir()
            && path.starts_with("volume-subpaths")
            && path.components().count() == 4
        {
            entries.skip_current_dir();
        }
        let access = format!(
            "{:o} {}:{}",
            metadata.mode(),
            metadata.uid(),
            metadata.gid()
        );
        collector.add(&format!("{label} /{}", path.display()), &access);
        if let Some(content) = content(entry.path()) {
            collector.add(&format!("{label} /{} holds", path.display()), &content);
        }
    }
}

fn content(path: &Path) -> Option<String> {
    if let Ok(target) = fs::read_link(path) {
        return Some(format!("-> {}", target.display()));
    }
    let bytes = fs::read(Some(path).filter(|path| path.is_file())?).ok()?;
    Some(canonical(&String::from_utf8_lossy(&bytes)))
}
