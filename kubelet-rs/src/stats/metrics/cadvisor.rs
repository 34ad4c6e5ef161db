//! `/metrics/cadvisor`: the series of cAdvisor that dashboards and alerts use, with its labels.

use prometheus::proto::MetricFamily;

use super::{Families, Series, seconds_since_epoch};
use crate::runtime::cri;
use crate::spec::PodExt;
use crate::stats::Stats;
use crate::stats::cgroup::Extent;
use crate::stats::network::Interface;
use crate::stats::reading::{DiskTraffic, Reading};
use crate::stats::sample::{ContainerSample, PodSample, Sample};

/// A series, and how to get its value.
type Column<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const CGROUP: [Column<Reading>; 20] = [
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
    ("container_pressure_cpu_stalled_seconds_total", "All waited for CPU.", |c| c.cpu_pressure.full.seconds()),
    ("container_pressure_cpu_waiting_seconds_total", "Some waited for CPU.", |c| c.cpu_pressure.some.seconds()),
    ("container_pressure_io_stalled_seconds_total", "All waited for I/O.", |c| c.io_pressure.full.seconds()),
    ("container_pressure_io_waiting_seconds_total", "Some waited for I/O.", |c| c.io_pressure.some.seconds()),
    ("container_pressure_memory_stalled_seconds_total", "All waited for memory.", |c| c.memory_pressure.full.seconds()),
    ("container_pressure_memory_waiting_seconds_total", "Some waited for memory.", |c| c.memory_pressure.some.seconds()),
];

/// Only for cgroups with a CPU limit.
#[rustfmt::skip]
const THROTTLING: [Column<Reading>; 4] = [
    ("container_cpu_cfs_periods_total", "Periods in which it ran.", |c| c.cpu.periods as f64),
    ("container_cpu_cfs_throttled_periods_total", "Periods cut short.", |c| c.cpu.throttled_periods as f64),
    ("container_cpu_cfs_throttled_seconds_total", "Time throttled.", |c| c.cpu.throttled.as_secs_f64()),
    ("container_spec_cpu_quota", "The CPU limit, in µs per period.", |c| c.cpu.quota_microseconds.unwrap_or(0) as f64),
];

const DISK: [Column<DiskTraffic>; 4] = [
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

const NETWORK: [Column<Interface>; 8] = [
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
        |link| link.sent.bytes as f64,
    ),
    (
        "container_network_transmit_errors_total",
        "Errors in sending.",
        |link| link.sent.errors as f64,
    ),
    (
        "container_network_transmit_packets_dropped_total",
        "Packets dropped.",
        |link| link.sent.dropped as f64,
    ),
    (
        "container_network_transmit_packets_total",
        "Packets sent.",
        |link| link.sent.packets as f64,
    ),
];

/// A cgroup, and whose it is. A pod's has no image, and a sandbox's no container: queries tell them apart by that.
#[derive(Clone, Copy)]
struct Subject<'a> {
    cgroup: &'a Reading,
    namespace: &'a str,
    pod: &'a str,
    container: &'a str,
    image: &'a str,
    runtime_id: &'a str,
}

impl Stats {
    pub(crate) async fn cadvisor_metrics(&self) -> Vec<MetricFamily> {
        let known = self
            .0
            .sandbox_image
            .get_or_try_init(|| async { self.ask_sandbox_image().await.ok_or(()) })
            .await;
        let sandbox_image = known.cloned().unwrap_or_else(|()| "pause".to_owned());
        self.blocking(move |sources| families(&sources.sample(Extent::Everything), &sandbox_image))
            .await
    }

    async fn ask_sandbox_image(&self) -> Option<String> {
        let pod_sandbox_id = self
            .0
            .pods
            .all()
            .iter()
            .find_map(|pod| Some(pod.observed.ready_sandbox()?.id.clone()))?;
        let (runtime, request) = (
            &self.0.runtime,
            cri::PodSandboxStatusRequest {
                pod_sandbox_id,
                verbose: true,
            },
        );
        let reply = runtime.call(request).await.ok()?;
        let info: serde_json::Value = serde_json::from_str(reply.info.get("info")?).ok()?;
        info["image"]
            .as_str()
            .filter(|image| !image.is_empty())
            .map(str::to_owned)
    }
}

fn families(sample: &Sample, sandbox_image: &str) -> Vec<MetricFamily> {
    let mut families = Families::default();
    let machine = [
        (
            ("machine_cpu_cores", "Logical cores."),
            sample.machine.cores as f64,
        ),
        (
            ("machine_memory_bytes", "Memory installed."),
            sample.machine.memory as f64,
        ),
        (
            ("machine_swap_bytes", "Swap installed."),
            sample.machine.swap as f64,
        ),
    ];
    machine
        .into_iter()
        .for_each(|(series, value)| families.add(series, &[], value, None));
    Subject::of_node(&sample.root).add_all(&mut families, &sample.interfaces);
    sample
        .system
        .iter()
        .for_each(|(_, cgroup)| Subject::of_node(cgroup).add_all(&mut families, &[]));
    sample
        .pods
        .iter()
        .for_each(|pod| add_pod(&mut families, pod, sandbox_image));
    families.finish()
}

fn add_pod(families: &mut Families, sample: &PodSample, sandbox_image: &str) {
    let (namespace, pod) = (
        sample.snapshot.pod.pod_namespace(),
        sample.snapshot.pod.pod_name(),
    );
    let whole = Subject {
        namespace,
        pod,
        ..Subject::of_node(&sample.cgroup)
    };
    whole.add_all(
        families,
        if sample.sandbox.is_none() {
            &sample.interfaces
        } else {
            &[]
        },
    );
    if let Some((runtime_id, cgroup)) = &sample.sandbox {
        Subject {
            cgroup,
            runtime_id,
            image: sandbox_image,
            ..whole
        }
        .add_all(families, &sample.interfaces);
    }
    for ContainerSample {
        instance,
        cgroup,
        processes,
    } in &sample.containers
    {
        let subject = Subject {
            cgroup,
            container: &instance.name,
            image: &instance.image,
            runtime_id: &instance.id,
            ..whole
        };
        subject.add_all(families, &[]);
        subject.add(
            families,
            ("container_processes", "Processes."),
            None,
            *processes as f64,
        );
        let started = seconds_since_epoch(instance.started_at).floor();
        subject.add(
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

impl<'a> Subject<'a> {
    fn of_node(cgroup: &'a Reading) -> Self {
        Self {
            cgroup,
            namespace: "",
            pod: "",
            container: "",
            image: "",
            runtime_id: "",
        }
    }

    fn add_all(self, families: &mut Families, interfaces: &[Interface]) {
        let Reading { cpu, disks, .. } = self.cgroup;
        let used = cpu.total.as_secs_f64();
        self.add(
            families,
            ("container_cpu_usage_seconds_total", "CPU time used."),
            Some(("cpu", "total")),
            used,
        );
        self.add_columns(families, &CGROUP, None, self.cgroup);
        if cpu.quota_microseconds.is_some() {
            self.add_columns(families, &THROTTLING, None, self.cgroup);
        }
        for (numbers, traffic) in disks {
            self.add_columns(
                families,
                &DISK,
                Some(("device", &device_name(numbers))),
                traffic,
            );
        }
        for interface in interfaces {
            self.add_columns(
                families,
                &NETWORK,
                Some(("interface", &interface.name)),
                interface,
            );
        }
    }

    fn add_columns<T>(
        self,
        families: &mut Families,
        columns: &[Column<T>],
        extra: Option<(&str, &str)>,
        source: &T,
    ) {
        columns
            .iter()
            .for_each(|(name, help, value)| self.add(families, (name, help), extra, value(source)));
    }

    fn add(self, families: &mut Families, series: Series, extra: Option<(&str, &str)>, value: f64) {
        let Self {
            cgroup,
            namespace,
            pod,
            container,
            image,
            runtime_id,
        } = self;
        let own = [
            ("container", container),
            ("id", &cgroup.path),
            ("image", image),
            ("name", runtime_id),
        ];
        let mut labels: Vec<_> = own
            .into_iter()
            .chain([("namespace", namespace), ("pod", pod)])
            .chain(extra)
            .collect();
        labels.sort_unstable();
        families.add(series, &labels, value, Some(cgroup.time));
    }
}

fn device_name(numbers: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{numbers}")).ok();
    link.and_then(|link| Some(format!("/dev/{}", link.file_name()?.display())))
        .unwrap_or_else(|| numbers.to_owned())
}
