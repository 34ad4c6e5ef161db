//! cAdvisor's series that have one value for each cgroup, disk or interface.

use crate::stats::cgroup_stats::{CgroupStats, DiskIo};
use crate::stats::disks::Disk;
use crate::stats::network::Interface;

/// A metric's name, its help text, and the function that gives its value.
pub(super) type MetricDefinition<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
pub(super) const CGROUP_METRICS: &[MetricDefinition<CgroupStats>] = &[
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
    ("container_memory_failcnt", "Times that usage reached the limit.", |c| c.memory.limit_hits as f64),
    ("container_memory_kernel_usage", "The kernel's memory.", |c| c.memory.kernel as f64),
    ("container_memory_total_active_file_bytes", "Active file pages.", |c| c.memory.active_file as f64),
    ("container_memory_total_inactive_file_bytes", "Inactive file pages.", |c| c.memory.inactive_file as f64),
    ("container_spec_cpu_shares", "The CPU weight, in shares.", |c| c.cpu.shares as f64),
    ("container_spec_memory_swap_limit_bytes", "The swap limit, or 0.", |c| c.memory.swap_limit.unwrap_or(0) as f64),
    ("container_spec_memory_reservation_limit_bytes", "Protected memory.", |c| c.memory.reservation.unwrap_or(0) as f64),
    ("container_processes", "Processes.", |c| c.processes.count as f64),
    ("container_file_descriptors", "Open files.", |c| c.processes.file_descriptors as f64),
    ("container_sockets", "Open sockets.", |c| c.processes.sockets as f64),
    ("container_threads_max", "The limit on threads, or 0.", |c| c.max_threads.unwrap_or(0) as f64),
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
pub(super) const THROTTLING_METRICS: &[MetricDefinition<CgroupStats>] = &[
    ("container_cpu_cfs_periods_total", "Periods in which it ran.", |c| c.cpu.periods as f64),
    ("container_cpu_cfs_throttled_periods_total", "Periods cut short.", |c| c.cpu.throttled_periods as f64),
    ("container_cpu_cfs_throttled_seconds_total", "Time throttled.", |c| c.cpu.throttled.as_secs_f64()),
    ("container_spec_cpu_quota", "The CPU limit, in µs per period.", |c| c.cpu.quota_microseconds.unwrap_or(0) as f64),
];

/// From 1.36, for cgroups with a CPU limit.
#[rustfmt::skip]
pub(super) const BURST_METRICS: &[MetricDefinition<CgroupStats>] = &[
    ("container_cpu_cfs_burst_periods_total", "Periods with a burst.", |c| c.cpu.bursts as f64),
    ("container_cpu_cfs_burst_seconds_total", "Time beyond the limit.", |c| c.cpu.burst.as_secs_f64()),
];

/// From 1.36.
#[rustfmt::skip]
pub(super) const HEALTH_METRICS: &[MetricDefinition<CgroupStats>] = &[
    ("container_health_state", "Docker's health check, of which CRI has none.", |_| -1.0),
];

/// From 1.37.
#[rustfmt::skip]
pub(super) const RECLAIM_METRICS: &[MetricDefinition<CgroupStats>] = &[
    ("container_memory_events_high_total", "Times that usage was throttled.", |c| c.memory.throttlings as f64),
    ("container_memory_events_max_total", "Times that usage reached the limit.", |c| c.memory.limit_hits as f64),
    ("container_memory_file_dirty_bytes", "Page cache that is still to be written.", |c| c.memory.dirty as f64),
    ("container_memory_file_writeback_bytes", "Page cache that is being written.", |c| c.memory.writeback as f64),
    ("container_memory_pgscan_total", "Pages scanned for reclaim.", |c| c.memory.pages_scanned as f64),
    ("container_memory_pgsteal_total", "Pages reclaimed.", |c| c.memory.pages_reclaimed as f64),
    ("container_memory_workingset_refault_anon_total", "Anonymous pages read back.", |c| c.memory.anonymous_refaults as f64),
    ("container_memory_workingset_refault_file_total", "File pages read back.", |c| c.memory.file_refaults as f64),
];

/// From 1.37.
#[rustfmt::skip]
pub(super) const CREATION_METRICS: &[MetricDefinition<CgroupStats>] = &[
    ("container_creation_time_seconds", "When its cgroup was made.", |c| c.created_at.as_second() as f64),
];

#[rustfmt::skip]
pub(super) const DISK_IO_METRICS: &[MetricDefinition<DiskIo>] = &[
    ("container_fs_reads_total", "Reads completed.", |io| io.reads as f64),
    ("container_fs_reads_bytes_total", "Bytes read.", |io| io.read_bytes as f64),
    ("container_fs_writes_total", "Writes completed.", |io| io.writes as f64),
    ("container_fs_writes_bytes_total", "Bytes written.", |io| io.written_bytes as f64),
];

/// Only for the root cgroup.
#[rustfmt::skip]
pub(super) const FILESYSTEM_METRICS: &[MetricDefinition<Disk>] = &[
    ("container_fs_limit_bytes", "The size.", |d| d.fs.capacity_bytes as f64),
    ("container_fs_usage_bytes", "Bytes in use.", |d| d.fs.used_bytes as f64),
    ("container_fs_inodes_total", "All inodes.", |d| d.fs.inodes as f64),
    ("container_fs_inodes_free", "Free inodes.", |d| d.fs.inodes_free as f64),
    ("container_fs_reads_merged_total", "Reads merged.", |d| d.io.reads.merged as f64),
    ("container_fs_sector_reads_total", "Sectors read.", |d| d.io.reads.sectors as f64),
    ("container_fs_read_seconds_total", "Time of reads.", |d| d.io.reads.time.as_secs_f64()),
    ("container_fs_writes_merged_total", "Writes merged.", |d| d.io.writes.merged as f64),
    ("container_fs_sector_writes_total", "Sectors written.", |d| d.io.writes.sectors as f64),
    ("container_fs_write_seconds_total", "Time of writes.", |d| d.io.writes.time.as_secs_f64()),
    ("container_fs_io_current", "Requests in progress.", |d| d.io.in_progress as f64),
    ("container_fs_io_time_seconds_total", "Time busy.", |d| d.io.busy.as_secs_f64()),
    ("container_fs_io_time_weighted_seconds_total", "Time of all requests.", |d| d.io.weighted.as_secs_f64()),
];

/// For a disk of which the root cgroup has no count of its own.
#[rustfmt::skip]
pub(super) const DISK_OPERATION_METRICS: &[MetricDefinition<Disk>] = &[
    ("container_fs_reads_total", "Reads completed.", |d| d.io.reads.completed as f64),
    ("container_fs_writes_total", "Writes completed.", |d| d.io.writes.completed as f64),
];

#[rustfmt::skip]
pub(super) const NETWORK_METRICS: &[MetricDefinition<Interface>] = &[
    ("container_network_receive_bytes_total", "Bytes received.", |link| link.received.bytes as f64),
    ("container_network_receive_errors_total", "Errors in receiving.", |link| link.received.errors as f64),
    ("container_network_receive_packets_dropped_total", "Packets dropped.", |link| link.received.dropped as f64),
    ("container_network_receive_packets_total", "Packets received.", |link| link.received.packets as f64),
    ("container_network_transmit_bytes_total", "Bytes sent.", |link| link.transmitted.bytes as f64),
    ("container_network_transmit_errors_total", "Errors in sending.", |link| link.transmitted.errors as f64),
    ("container_network_transmit_packets_dropped_total", "Packets dropped.", |link| link.transmitted.dropped as f64),
    ("container_network_transmit_packets_total", "Packets sent.", |link| link.transmitted.packets as f64),
];

/// Upstream's kubelet measures no load, and until 1.37 serves it as 0.
#[rustfmt::skip]
pub(super) const LOAD_METRICS: &[MetricDefinition<CgroupStats>] = &[
    ("container_cpu_load_average_10s", "Not measured.", |_| 0.0),
    ("container_cpu_load_d_average_10s", "Not measured.", |_| 0.0),
];

pub(super) const TASK_STATES: [&str; 5] = [
    "iowaiting",
    "running",
    "sleeping",
    "stopped",
    "uninterruptible",
];
