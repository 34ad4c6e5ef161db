//! The traffic counters of a network namespace.

use super::kernel_file::KernelFile;

/// The first columns of each direction in `/proc/net/dev`.
const RECEIVE_COLUMN: usize = 0;
const TRANSMIT_COLUMN: usize = 8;

/// These are the host's ends of containers' links, which would count each pod's traffic twice.
const IGNORED_PREFIXES: [&str; 3] = ["veth", "docker", "nerdctl"];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Interface {
    pub(super) name: String,
    pub(super) received: Counters,
    pub(super) transmitted: Counters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Counters {
    pub(super) bytes: u64,
    pub(super) packets: u64,
    pub(super) errors: u64,
    pub(super) dropped: u64,
}

/// The interfaces in the network namespace of a process.
pub(super) fn interfaces(pid: u32) -> Vec<Interface> {
    KernelFile::read(format!("/proc/{pid}/net/dev"))
        .lines()
        .filter_map(parse_interface)
        .collect()
}

pub(super) fn parse_interface(line: &str) -> Option<Interface> {
    let (name, counters) = line.trim_start().split_once(':')?;
    if name == "lo"
        || IGNORED_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
    {
        return None;
    }
    let counters: Vec<u64> = counters.split_whitespace().flat_map(str::parse).collect();
    let counters_at = |start: usize| {
        let [bytes, packets, errors, dropped] = *counters.get(start..)?.first_chunk()?;
        Some(Counters {
            bytes,
            packets,
            errors,
            dropped,
        })
    };
    Some(Interface {
        name: name.to_owned(),
        received: counters_at(RECEIVE_COLUMN)?,
        transmitted: counters_at(TRANSMIT_COLUMN)?,
    })
}
