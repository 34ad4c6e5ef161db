//! The figures of one cgroup, whichever version they came from.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use crate::runtime::cri;

#[derive(Clone, Debug, Default)]
pub(super) struct Reading {
    /// Below the hierarchy's root, with a leading slash.
    pub(super) path: String,
    pub(super) time: Timestamp,
    pub(super) cpu: Cpu,
    pub(super) memory: Memory,
    pub(super) threads: u64,
    /// By `MAJOR:MINOR`.
    pub(super) disks: BTreeMap<String, DiskTraffic>,
    pub(super) cpu_pressure: Pressure,
    pub(super) memory_pressure: Pressure,
    pub(super) io_pressure: Pressure,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Cpu {
    pub(super) total: Duration,
    pub(super) user: Duration,
    pub(super) system: Duration,
    pub(super) periods: u64,
    pub(super) throttled_periods: u64,
    pub(super) throttled: Duration,
    pub(super) period_microseconds: u64,
    pub(super) quota_microseconds: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Memory {
    pub(super) usage: u64,
    pub(super) peak: u64,
    pub(super) inactive_file: u64,
    pub(super) rss: u64,
    pub(super) cache: u64,
    pub(super) mapped_file: u64,
    pub(super) page_faults: u64,
    pub(super) major_page_faults: u64,
    pub(super) oom_kills: u64,
    pub(super) limit: Option<u64>,
    pub(super) swap: u64,
    pub(super) swap_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct DiskTraffic {
    pub(super) reads: u64,
    pub(super) writes: u64,
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Pressure {
    pub(super) full: Stalls,
    pub(super) some: Stalls,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(super) struct Stalls {
    /// Microseconds.
    pub(super) total: u64,
    pub(super) avg10: f64,
    pub(super) avg60: f64,
    pub(super) avg300: f64,
}

impl Reading {
    /// What the runtime says of a container, whose ID stands in for the path.
    pub(super) fn reported(id: &str, stats: &cri::ContainerStats) -> Option<Self> {
        let (cpu, memory) = stats.cpu.as_ref().zip(stats.memory.as_ref())?;
        let number = |value: Option<cri::UInt64Value>| value.map_or(0, |value| value.value);
        let working_set = number(memory.working_set_bytes);
        let usage = number(memory.usage_bytes).max(working_set);
        let available = Some(number(memory.available_bytes)).filter(|bytes| *bytes > 0);
        Some(Self {
            path: id.to_owned(),
            time: Timestamp::from_nanosecond(cpu.timestamp.into()).ok()?,
            cpu: Cpu {
                total: Duration::from_nanos(number(cpu.usage_core_nano_seconds)),
                ..Cpu::default()
            },
            memory: Memory {
                usage,
                inactive_file: usage - working_set,
                rss: number(memory.rss_bytes),
                page_faults: number(memory.page_faults),
                major_page_faults: number(memory.major_page_faults),
                limit: available.map(|bytes| bytes.saturating_add(working_set)),
                ..Memory::default()
            },
            ..Self::default()
        })
    }
}

impl Stalls {
    pub(super) fn seconds(&self) -> f64 {
        self.total as f64 / 1e6
    }
}

impl Memory {
    /// What could not be reclaimed cheaply.
    pub(super) fn working_set(&self) -> u64 {
        self.usage.saturating_sub(self.inactive_file)
    }
}
