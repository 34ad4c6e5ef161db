//! `/metrics/cadvisor`: the series of cAdvisor, with its labels.

mod definitions;
mod machine;

use component::features::Release;
use jiff::Timestamp;
use prometheus::proto::MetricFamily;

use self::definitions::*;
use super::{Descriptor, MetricFamilies, seconds_since_epoch};
use crate::runtime::cri;
use crate::spec::PodExt;
use crate::stats::cgroup_reader::MetricSet;
use crate::stats::cgroup_stats::CgroupStats;
use crate::stats::network::Interface;
use crate::stats::sample::PodSample;
use crate::stats::{Shared, StatsProvider, disks};

/// The `image` label of sandboxes until the runtime has named the real image.
const DEFAULT_SANDBOX_IMAGE: &str = "pause";

/// A cgroup with the values of its labels. Queries recognize a pod's cgroup by its empty `image`, and a sandbox's by
/// its empty `container`.
#[derive(Clone, Copy)]
struct LabeledCgroup<'a> {
    cgroup: &'a CgroupStats,
    namespace: &'a str,
    pod: &'a str,
    container: &'a str,
    image: &'a str,
    runtime_id: &'a str,
    started_at: Timestamp,
    release: Release,
}

impl StatsProvider {
    pub(crate) async fn cadvisor_metrics(&self) -> Vec<MetricFamily> {
        let fetch = || async { self.fetch_sandbox_image().await.ok_or(()) };
        let cached = self.0.sandbox_image.get_or_try_init(fetch).await;
        let sandbox_image = cached
            .map_or(DEFAULT_SANDBOX_IMAGE, String::as_str)
            .to_owned();
        self.with_shared(move |shared| families(shared, &sandbox_image))
            .await
    }

    async fn fetch_sandbox_image(&self) -> Option<String> {
        let pod_sandbox_id = self
            .0
            .pods
            .all()
            .iter()
            .find_map(|pod| Some(pod.runtime_status.ready_sandbox()?.id.clone()))?;
        let request = cri::PodSandboxStatusRequest {
            pod_sandbox_id: pod_sandbox_id.to_string(),
            verbose: true,
        };
        let reply = self.0.runtime.call(request).await.ok()?;
        let info: serde_json::Value = serde_json::from_str(reply.info.get("info")?).ok()?;
        info["image"]
            .as_str()
            .filter(|image| !image.is_empty())
            .map(str::to_owned)
    }
}

/// Blocks.
fn families(shared: &Shared, sandbox_image: &str) -> Vec<MetricFamily> {
    let sample = shared.sample(MetricSet::All);
    let release = shared.config.features.release;
    let mut families = MetricFamilies::default();
    machine::add(&mut families, &sample.machine, &shared.system_info);
    let has_failed = f64::from(sample.root.path.is_empty());
    let descriptor = ("container_scrape_error", "1 if the cgroups cannot be read.");
    families.add(descriptor, &[], has_failed, None);
    let root = LabeledCgroup {
        started_at: sample.machine.booted_at,
        ..LabeledCgroup::without_pod(&sample.root, release)
    };
    root.add_all(&mut families, &sample.interfaces);
    let counted: Vec<_> = sample
        .root
        .disk_io
        .keys()
        .map(|id| device_name(id))
        .collect();
    for disk in disks::read(&shared.config.root_dir) {
        let device = [("device", disk.device.as_str())];
        root.add_metrics(&mut families, FILESYSTEM_METRICS, &device, &disk);
        if !counted.contains(&disk.device) {
            root.add_metrics(&mut families, DISK_OPERATION_METRICS, &device, &disk);
        }
    }
    let system = sample.system_containers.iter().map(|(_, cgroup)| cgroup);
    for cgroup in system.chain(&qos_cgroups(shared)) {
        LabeledCgroup::without_pod(cgroup, release).add_all(&mut families, &[]);
    }
    for pod in &sample.pods {
        add_pod(&mut families, pod, sandbox_image, release);
    }
    families.finish()
}

fn qos_cgroups(shared: &Shared) -> Vec<CgroupStats> {
    let children = shared
        .pods_cgroup()
        .map(|path| shared.cgroups.children(path));
    let is_class = |path: &String| {
        let name = path.trim_end_matches(".slice");
        name.ends_with("burstable") || name.ends_with("besteffort")
    };
    let classes = children.into_iter().flatten().filter(is_class);
    classes
        .filter_map(|path| shared.cgroups.read(&path, MetricSet::All))
        .collect()
}

fn add_pod(
    families: &mut MetricFamilies,
    sample: &PodSample,
    sandbox_image: &str,
    release: Release,
) {
    let pod_cgroup = LabeledCgroup {
        namespace: sample.snapshot.pod.pod_namespace(),
        pod: sample.snapshot.pod.pod_name(),
        ..LabeledCgroup::without_pod(&sample.cgroup, release)
    };
    // Network metrics go on the sandbox if it has a cgroup, and otherwise on the pod.
    match &sample.sandbox {
        Some((runtime_id, cgroup)) => {
            pod_cgroup.add_all(families, &[]);
            let sandbox = LabeledCgroup {
                cgroup,
                runtime_id,
                image: sandbox_image,
                ..pod_cgroup
            };
            sandbox.add_all(families, &sample.interfaces);
        }
        None => pod_cgroup.add_all(families, &sample.interfaces),
    }
    for container in &sample.containers {
        let instance = &container.instance;
        let labeled = LabeledCgroup {
            cgroup: &container.cgroup,
            container: &instance.name,
            image: &instance.image,
            runtime_id: &instance.id,
            started_at: instance.started_at,
            ..pod_cgroup
        };
        labeled.add_all(families, &[]);
    }
}

impl<'a> LabeledCgroup<'a> {
    fn without_pod(cgroup: &'a CgroupStats, release: Release) -> Self {
        Self {
            cgroup,
            namespace: "",
            pod: "",
            container: "",
            image: "",
            runtime_id: "",
            started_at: cgroup.created_at,
            release,
        }
    }

    fn add_all(self, families: &mut MetricFamilies, interfaces: &[Interface]) {
        let cgroup = self.cgroup;
        let descriptor = ("container_cpu_usage_seconds_total", "CPU time used.");
        self.add(
            families,
            descriptor,
            &[("cpu", "total")],
            cgroup.cpu.total.as_secs_f64(),
        );
        let descriptor = ("container_start_time_seconds", "When it started.");
        self.add(
            families,
            descriptor,
            &[],
            seconds_since_epoch(self.started_at).floor(),
        );
        if let Some(limit) = cgroup.processes.max_open_files {
            let descriptor = ("container_ulimits_soft", "A limit of the first process.");
            self.add(
                families,
                descriptor,
                &[("ulimit", "max_open_files")],
                limit as f64,
            );
        }
        self.add_metrics(families, CGROUP_METRICS, &[], cgroup);
        let has_quota = cgroup.cpu.quota_microseconds.is_some();
        let is_from_1_36 = self.release >= Release::V1_36;
        let is_from_1_37 = self.release >= Release::V1_37;
        for (definitions, applies) in [
            (THROTTLING_METRICS, has_quota),
            (BURST_METRICS, has_quota && is_from_1_36),
            (HEALTH_METRICS, is_from_1_36),
            (RECLAIM_METRICS, is_from_1_37),
            (CREATION_METRICS, is_from_1_37),
        ] {
            if applies {
                self.add_metrics(families, definitions, &[], cgroup);
            }
        }
        if !is_from_1_37 {
            self.add_metrics(families, LOAD_METRICS, &[], cgroup);
            for state in TASK_STATES {
                self.add(
                    families,
                    ("container_tasks_state", "Not measured."),
                    &[("state", state)],
                    0.0,
                );
            }
        }
        self.add_page_faults(families);
        self.add_disk_io(families);
        for interface in interfaces {
            self.add_metrics(
                families,
                NETWORK_METRICS,
                &[("interface", &interface.name)],
                interface,
            );
        }
    }

    /// Both scopes include the descendants, as they do upstream on cgroup v2.
    fn add_page_faults(self, families: &mut MetricFamilies) {
        let memory = self.cgroup.memory;
        for (kind, count) in [
            ("pgfault", memory.page_faults),
            ("pgmajfault", memory.major_page_faults),
        ] {
            for scope in ["container", "hierarchy"] {
                let descriptor = ("container_memory_failures_total", "Page faults.");
                self.add(
                    families,
                    descriptor,
                    &[("failure_type", kind), ("scope", scope)],
                    count as f64,
                );
            }
        }
    }

    fn add_disk_io(self, families: &mut MetricFamilies) {
        for (numbers, io) in &self.cgroup.disk_io {
            let device = ("device", &*device_name(numbers));
            self.add_metrics(families, DISK_IO_METRICS, &[device], io);
            let (major, minor) = numbers.split_once(':').unwrap_or_default();
            for (operation, bytes) in [("Read", io.read_bytes), ("Write", io.written_bytes)] {
                let labels = [
                    device,
                    ("major", major),
                    ("minor", minor),
                    ("operation", operation),
                ];
                let descriptor = ("container_blkio_device_usage_total", "Bytes moved.");
                self.add(families, descriptor, &labels, bytes as f64);
            }
        }
    }

    fn add_metrics<T>(
        self,
        families: &mut MetricFamilies,
        definitions: &[MetricDefinition<T>],
        extra_labels: &[(&str, &str)],
        source: &T,
    ) {
        for (name, help, value) in definitions {
            self.add(families, (name, help), extra_labels, value(source));
        }
    }

    fn add(
        self,
        families: &mut MetricFamilies,
        descriptor: Descriptor,
        extra_labels: &[(&str, &str)],
        value: f64,
    ) {
        let Self {
            cgroup,
            namespace,
            pod,
            container,
            image,
            runtime_id,
            ..
        } = self;
        let base_labels = [
            ("container", container),
            ("id", &cgroup.path),
            ("image", image),
            ("name", runtime_id),
        ];
        let mut labels: Vec<_> = base_labels
            .into_iter()
            .chain([("namespace", namespace), ("pod", pod)])
            .chain(extra_labels.iter().copied())
            .collect();
        labels.sort_unstable();
        families.add(descriptor, &labels, value, Some(cgroup.time));
    }
}

/// The path of the block device `MAJOR:MINOR`, or those numbers if sysfs does not know it. Blocks.
fn device_name(numbers: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{numbers}")).ok();
    link.and_then(|link| Some(format!("/dev/{}", link.file_name()?.display())))
        .unwrap_or_else(|| numbers.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_families_are_those_of_the_release() {
        let has = |release, name: &str| {
            let mut families = MetricFamilies::default();
            LabeledCgroup::without_pod(&CgroupStats::default(), release)
                .add_all(&mut families, &[]);
            families.finish().iter().any(|family| family.name() == name)
        };
        for (name, expected) in [
            ("container_health_state", [false, true, true]),
            ("container_cpu_load_average_10s", [true, true, false]),
            ("container_memory_events_high_total", [false, false, true]),
            ("container_memory_events_max_total", [false, false, true]),
            ("container_creation_time_seconds", [false, false, true]),
        ] {
            let releases = [Release::V1_35, Release::V1_36, Release::V1_37];
            assert_eq!(
                releases.map(|release| has(release, name)),
                expected,
                "{name}"
            );
        }
    }
}
