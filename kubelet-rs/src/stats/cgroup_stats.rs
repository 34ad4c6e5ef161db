//! The usage and limits of one cgroup, in the same form for cgroup v1, cgroup v2 and CRI.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::processes::Processes;
use super::summary::PsiStats;
use crate::runtime::cri;

#[derive(Clone, Debug, Default)]
pub(super) struct CgroupStats {
    /// Relative to the cgroup mount, with a leading slash.
    pub(super) path: String,
    pub(super) time: Timestamp,
    pub(super) cpu: CpuUsage,
    pub(super) memory: MemoryUsage,
    pub(super) created_at: Timestamp,
    /// As on cgroup v1 without `CPUAccounting`, so its CPU times are unknown.
    pub(super) lacks_cpu_accounting: bool,
    pub(super) threads: u64,
    pub(super) max_threads: Option<u64>,
    pub(super) processes: Processes,
    /// Keyed by the device's `MAJOR:MINOR`.
    pub(super) disk_io: BTreeMap<String, DiskIo>,
    pub(super) cpu_psi: PsiStats,
    pub(super) memory_psi: PsiStats,
    pub(super) io_psi: PsiStats,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct CpuUsage {
    pub(super) total: Duration,
    pub(super) user: Duration,
    pub(super) system: Duration,
    pub(super) periods: u64,
    pub(super) throttled_periods: u64,
    pub(super) throttled: Duration,
    pub(super) bursts: u64,
    pub(super) burst: Duration,
    pub(super) shares: u64,
    pub(super) period_microseconds: u64,
    pub(super) quota_microseconds: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MemoryUsage {
    pub(super) usage: u64,
    pub(super) peak: u64,
    pub(super) inactive_file: u64,
    pub(super) active_file: u64,
    pub(super) kernel: u64,
    pub(super) rss: u64,
    pub(super) cache: u64,
    pub(super) mapped_file: u64,
    pub(super) page_faults: u64,
    pub(super) major_page_faults: u64,
    pub(super) oom_kills: u64,
    /// How often usage has reached the limit.
    pub(super) limit_hits: u64,
    /// How often usage has passed `memory.high`.
    pub(super) throttlings: u64,
    pub(super) dirty: u64,
    pub(super) writeback: u64,
    pub(super) pages_scanned: u64,
    pub(super) pages_reclaimed: u64,
    pub(super) file_refaults: u64,
    pub(super) anonymous_refaults: u64,
    pub(super) reservation: Option<u64>,
    pub(super) limit: Option<u64>,
    pub(super) swap: u64,
    pub(super) swap_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct DiskIo {
    pub(super) reads: u64,
    pub(super) writes: u64,
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
}

impl CgroupStats {
    /// For a container that has no cgroup on the host. Its ID takes the place of the path.
    pub(super) fn from_cri(id: &str, stats: &cri::ContainerStats) -> Option<Self> {
        let (cpu, memory) = stats.cpu.as_ref().zip(stats.memory.as_ref())?;
        let number = |value: Option<cri::UInt64Value>| value.map_or(0, |value| value.value);
        let working_set = number(memory.working_set_bytes);
        let usage = number(memory.usage_bytes).max(working_set);
        let available = Some(number(memory.available_bytes)).filter(|bytes| *bytes > 0);
        Some(Self {
            path: id.to_owned(),
            time: Timestamp::from_nanosecond(cpu.timestamp.into()).ok()?,
            cpu: CpuUsage {
                total: Duration::from_nanos(number(cpu.usage_core_nano_seconds)),
                ..CpuUsage::default()
            },
            memory: MemoryUsage {
                usage,
                inactive_file: usage - working_set,
                rss: number(memory.rss_bytes),
                page_faults: number(memory.page_faults),
                major_page_faults: number(memory.major_page_faults),
                limit: available.map(|bytes| bytes.saturating_add(working_set)),
                ..MemoryUsage::default()
            },
            ..Self::default()
        })
    }

    /// The CPU and memory usage of a pod that has no cgroup. Its sandbox's ID takes the place of the path.
    pub(super) fn sum<'a>(id: &str, containers: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self {
            path: id.to_owned(),
            time: Timestamp::now(),
            ..Self::default()
        };
        for Self { cpu, memory, .. } in containers {
            sum.cpu.total += cpu.total;
            sum.memory.usage += memory.usage;
            sum.memory.inactive_file += memory.inactive_file;
            sum.memory.rss += memory.rss;
            sum.memory.swap += memory.swap;
            sum.memory.page_faults += memory.page_faults;
            sum.memory.major_page_faults += memory.major_page_faults;
        }
        sum
    }
}

impl MemoryUsage {
    /// The memory that the kernel cannot reclaim cheaply. Eviction and metrics-server use this value.
    pub(super) fn working_set(&self) -> u64 {
        self.usage.saturating_sub(self.inactive_file)
    }
}
