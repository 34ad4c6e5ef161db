//! `/metrics/cadvisor`: the series of cAdvisor that dashboards and alerts use, with its labels.

use prometheus::proto::MetricFamily;

use super::{Descriptor, MetricFamilies, seconds_since_epoch};
use crate::runtime::cri;
use crate::spec::PodExt;
use crate::stats::StatsProvider;
use crate::stats::cgroup_reader::MetricSet;
use crate::stats::cgroup_stats::{CgroupStats, DiskIo};
use crate::stats::network::Interface;
use crate::stats::sample::{ContainerSample, PodSample, Sample};

/// The `image` label of sandboxes until the runtime has named the real image.
const DEFAULT_SANDBOX_IMAGE: &str = "pause";

/// A metric's name, its help text, and the function that gives its value.
type MetricDefinition<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const CGROUP_METRICS: [MetricDefinition<CgroupStats>; 20] = [
    ("container_cpu_user_seconds_total", "CPU time in user mode.", |c| c.cpu.user.as_secs_f64()),
    ("container_cpu_system_seconds_total", "CPU time in the kernel.", |c| c.cpu.system.as_secs_f64()),
    ("container_last_seen", "When the cgroup was read.", |c| c.time.as_second() as f64),
    ("container_memory_cache", "Page cache.", |c| c.memory.cache as f64),
    ("container_memory_mapped_file", "Mapped files.", |c| c.memory.mapped_file as f64),
    ("container_memory_max_usage_bytes", "The most memory ever in use.", |c| c.memory.peak as f64),
    ("container_memory_rss", "Anonymous memory.", |c| c.memory.rss as f64),
    ("container_memory_swap", "Swap in use.", |c| c.memory.swap as f64),
    ("container_memory_usage_bytes", "All memory in use.", |c| c.memory.usage as f64),
    ("container_memory_working_set_bytes", "Memory less inactive file pages.", |c| c.memory.working_set() as f64),
    ("container_oom_events_total", "Processes killed for want of memory.", |c| c.memory.oom_kills as f64),
    ("container_spec_cpu_period", "The period of the CPU limit, in µs.", |c| c.cpu.period_microseconds as f64),
    ("container_spec_memory_limit_bytes", "The memory limit, or 0.", |c| c.memory.limit.unwrap_or(0) as f64),
    ("container_threads", "Threads.", |c| c.threads as f64),
    ("container_pressure_cpu_stalled_seconds_total", "All waited for CPU.", |c| c.cpu_psi.full.seconds()),
    ("container_pressure_cpu_waiting_seconds_total", "Some waited for CPU.", |c| c.cpu_psi.some.seconds()),
    ("container_pressure_io_stalled_seconds_total", "All waited for I/O.", |c| c.io_psi.full.seconds()),
    ("container_pressure_io_waiting_seconds_total", "Some waited for I/O.", |c| c.io_psi.some.seconds()),
    ("container_pressure_memory_stalled_seconds_total", "All waited for memory.", |c| c.memory_psi.full.seconds()),
    ("container_pressure_memory_waiting_seconds_total", "Some waited for memory.", |c| c.memory_psi.some.seconds()),
];

/// Only for cgroups with a CPU limit.
#[rustfmt::skip]
const THROTTLING_METRICS: [MetricDefinition<CgroupStats>; 4] = [
    ("container_cpu_cfs_periods_total", "Periods in which it ran.", |c| c.cpu.periods as f64),
    ("container_cpu_cfs_throttled_periods_total", "Periods cut short.", |c| c.cpu.throttled_periods as f64),
    ("container_cpu_cfs_throttled_seconds_total", "Time throttled.", |c| c.cpu.throttled.as_secs_f64()),
    ("container_spec_cpu_quota", "The CPU limit, in µs per period.", |c| c.cpu.quota_microseconds.unwrap_or(0) as f64),
];

const DISK_IO_METRICS: [MetricDefinition<DiskIo>; 4] = [
    ("container_fs_reads_total", "Reads completed.", |disk| {
        disk.reads as f64
    }),
    ("container_fs_reads_bytes_total", "Bytes read.", |disk| {
        disk.read_bytes as f64
    }),
    ("container_fs_writes_total", "Writes completed.", |disk| {
        disk.writes as f64
    }),
    (
        "container_fs_writes_bytes_total",
        "Bytes written.",
        |disk| disk.written_bytes as f64,
    ),
];

const NETWORK_METRICS: [MetricDefinition<Interface>; 8] = [
    (
        "container_network_receive_bytes_total",
        "Bytes received.",
        |link| link.received.bytes as f64,
    ),
    (
        "container_network_receive_errors_total",
        "Errors in receiving.",
        |link| link.received.errors as f64,
    ),
    (
        "container_network_receive_packets_dropped_total",
        "Packets dropped.",
        |link| link.received.dropped as f64,
    ),
    (
        "container_network_receive_packets_total",
        "Packets received.",
        |link| link.received.packets as f64,
    ),
    (
        "container_network_transmit_bytes_total",
        "Bytes sent.",
        |link| link.transmitted.bytes as f64,
    ),
    (
        "container_network_transmit_errors_total",
        "Errors in sending.",
        |link| link.transmitted.errors as f64,
    ),
    (
        "container_network_transmit_packets_dropped_total",
        "Packets dropped.",
        |link| link.transmitted.dropped as f64,
    ),
    (
        "container_network_transmit_packets_total",
        "Packets sent.",
        |link| link.transmitted.packets as f64,
    ),
];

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
}

impl StatsProvider {
    pub(crate) async fn cadvisor_metrics(&self) -> Vec<MetricFamily> {
        let fetch = || async { self.fetch_sandbox_image().await.ok_or(()) };
        let cached = self.0.sandbox_image.get_or_try_init(fetch).await;
        let sandbox_image = cached
            .map_or(DEFAULT_SANDBOX_IMAGE, String::as_str)
            .to_owned();
        self.with_shared(move |shared| families(&shared.sample(MetricSet::All), &sandbox_image))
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

fn families(sample: &Sample, sandbox_image: &str) -> Vec<MetricFamily> {
    let mut families = MetricFamilies::default();
    let machine = &sample.machine;
    let mut add = |name, help, value| families.add((name, help), &[], value, None);
    add("machine_cpu_cores", "Logical cores.", machine.cores as f64);
    add(
        "machine_memory_bytes",
        "Memory installed.",
        machine.memory_bytes as f64,
    );
    add(
        "machine_swap_bytes",
        "Swap installed.",
        machine.swap_bytes as f64,
    );
    LabeledCgroup::without_pod(&sample.root).add_all(&mut families, &sample.interfaces);
    for (_, cgroup) in &sample.system_containers {
        LabeledCgroup::without_pod(cgroup).add_all(&mut families, &[]);
    }
    for pod in &sample.pods {
        add_pod(&mut families, pod, sandbox_image);
    }
    families.finish()
}

fn add_pod(families: &mut MetricFamilies, sample: &PodSample, sandbox_image: &str) {
    let pod_cgroup = LabeledCgroup {
        namespace: sample.snapshot.pod.pod_namespace(),
        pod: sample.snapshot.pod.pod_name(),
        ..LabeledCgroup::without_pod(&sample.cgroup)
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
    for ContainerSample {
        instance,
        cgroup,
        process_count,
    } in &sample.containers
    {
        let container = LabeledCgroup {
            cgroup,
            container: &instance.name,
            image: &instance.image,
            runtime_id: &instance.id,
            ..pod_cgroup
        };
        container.add_all(families, &[]);
        container.add(
            families,
            ("container_processes", "Processes."),
            None,
            *process_count as f64,
        );
        let started = seconds_since_epoch(instance.started_at).floor();
        container.add(
            families,
            (
                "container_start_time_seconds",
                "When the container started.",
            ),
            None,
            started,
        );
    }
}

impl<'a> LabeledCgroup<'a> {
    fn without_pod(cgroup: &'a CgroupStats) -> Self {
        Self {
            cgroup,
            namespace: "",
            pod: "",
            container: "",
            image: "",
            runtime_id: "",
        }
    }

    fn add_all(self, families: &mut MetricFamilies, interfaces: &[Interface]) {
        let CgroupStats { cpu, disk_io, .. } = self.cgroup;
        let used = cpu.total.as_secs_f64();
        self.add(
            families,
            ("container_cpu_usage_seconds_total", "CPU time used."),
            Some(("cpu", "total")),
            used,
        );
        self.add_metrics(families, &CGROUP_METRICS, None, self.cgroup);
        if cpu.quota_microseconds.is_some() {
            self.add_metrics(families, &THROTTLING_METRICS, None, self.cgroup);
        }
        for (numbers, io) in disk_io {
            self.add_metrics(
                families,
                &DISK_IO_METRICS,
                Some(("device", &device_name(numbers))),
                io,
            );
        }
        for interface in interfaces {
            self.add_metrics(
                families,
                &NETWORK_METRICS,
                Some(("interface", &interface.name)),
                interface,
            );
        }
    }

    fn add_metrics<T>(
        self,
        families: &mut MetricFamilies,
        definitions: &[MetricDefinition<T>],
        extra_label: Option<(&str, &str)>,
        source: &T,
    ) {
        for (name, help, value) in definitions {
            self.add(families, (name, help), extra_label, value(source));
        }
    }

    fn add(
        self,
        families: &mut MetricFamilies,
        descriptor: Descriptor,
        extra_label: Option<(&str, &str)>,
        value: f64,
    ) {
        let Self {
            cgroup,
            namespace,
            pod,
            container,
            image,
            runtime_id,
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
            .chain(extra_label)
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
