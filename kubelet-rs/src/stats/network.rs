//! The traffic counters of a network namespace.

use super::cgroup::Table;

/// The ends of pods' links on the node would count each pod's traffic again.
const IGNORED: [&str; 3] = ["veth", "docker", "nerdctl"];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Interface {
    pub(super) name: String,
    pub(super) received: Traffic,
    pub(super) sent: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Traffic {
    pub(super) bytes: u64,
    pub(super) packets: u64,
    pub(super) errors: u64,
    pub(super) dropped: u64,
}

/// Those of the namespace that a process is in.
pub(super) fn interfaces(process: u32) -> Vec<Interface> {
    Table::read(format!("/proc/{process}/net/dev"))
        .0
        .lines()
        .filter_map(interface)
        .collect()
}

pub(super) fn interface(line: &str) -> Option<Interface> {
    let (name, counters) = line.trim_start().split_once(':')?;
    if name == "lo" || IGNORED.iter().any(|prefix| name.starts_with(prefix)) {
        return None;
    }
    let counters: Vec<u64> = counters.split_whitespace().flat_map(str::parse).collect();
    let traffic = |start: usize| {
        let [bytes, packets, errors, dropped] = *counters.get(start..)?.first_chunk()?;
        Some(Traffic {
            bytes,
            packets,
            errors,
            dropped,
        })
    };
    Some(Interface {
        name: name.to_owned(),
        received: traffic(0)?,
        sent: traffic(8)?,
    })
}
