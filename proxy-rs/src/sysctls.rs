//! Sets the sysctls, module parameters and OOM score that the configuration asks for. Every function blocks.

use std::{fs, io};

use crate::config::{Config, ProxyMode};
use crate::conntrack;
use crate::model::Node;

const CONNTRACK_SYSCTL_PREFIX: &str = "/proc/sys/net/netfilter/nf_conntrack";
/// The ratio of `nf_conntrack_max` to `hashsize` that kube-proxy uses.
const ENTRIES_PER_HASH_BUCKET: i64 = 4;

#[derive(Debug, thiserror::Error)]
#[error("cannot set {path} to {value}")]
pub(crate) struct Error {
    path: String,
    value: i64,
    source: io::Error,
}

enum Desired {
    Exactly(i64),
    AtLeast(i64),
}

/// Applies the node-wide settings, and returns those that failed. This needs more privileges than the rest of the
/// proxy.
pub(crate) fn apply_node_settings(config: &Config) -> Vec<Error> {
    if let Err(error) = conntrack::load_module() {
        tracing::warn!(%error, "cannot reach conntrack over netlink");
    }
    let conntrack = &config.conntrack;
    let mut settings = Vec::new();
    if conntrack.max_per_core > 0 {
        let cores = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)
            .ok()
            .flatten()
            .unwrap_or(1);
        let entries = (i64::from(conntrack.max_per_core) * cores).max(conntrack.min.into());
        settings.push((
            format!("{CONNTRACK_SYSCTL_PREFIX}_max"),
            Desired::AtLeast(entries),
        ));
        settings.push((
            "/sys/module/nf_conntrack/parameters/hashsize".to_owned(),
            Desired::AtLeast(entries / ENTRIES_PER_HASH_BUCKET),
        ));
    }
    let sysctls = [
        (
            "tcp_timeout_established",
            conntrack.tcp_established_timeout.0.as_secs(),
        ),
        (
            "tcp_timeout_close_wait",
            conntrack.tcp_close_wait_timeout.0.as_secs(),
        ),
        ("udp_timeout", conntrack.udp_timeout.0.as_secs()),
        (
            "udp_timeout_stream",
            conntrack.udp_stream_timeout.0.as_secs(),
        ),
        ("tcp_be_liberal", conntrack.tcp_be_liberal.into()),
    ];
    // Zero means that the kernel's value is left as it is.
    for (name, value) in sysctls.into_iter().filter(|(_, value)| *value > 0) {
        settings.push((
            format!("{CONNTRACK_SYSCTL_PREFIX}_{name}"),
            Desired::Exactly(value as i64),
        ));
    }
    if config.mode == ProxyMode::Iptables && config.network(&Node::default()).localhost_node_ports {
        settings.push((
            "/proc/sys/net/ipv4/conf/all/route_localnet".to_owned(),
            Desired::Exactly(1),
        ));
    }
    settings
        .into_iter()
        .filter_map(|(path, desired)| set(path, desired).err())
        .collect()
}

pub(crate) fn set_oom_score_adj(adjustment: i32) -> Result<(), Error> {
    set(
        "/proc/self/oom_score_adj".to_owned(),
        Desired::Exactly(adjustment.into()),
    )
}

/// Skips the write if the value is already right, because the file may be read-only in a container.
fn set(path: String, desired: Desired) -> Result<(), Error> {
    let current = fs::read_to_string(&path)
        .ok()
        .and_then(|text| text.trim().parse::<i64>().ok());
    let value = match desired {
        Desired::Exactly(value) => value,
        Desired::AtLeast(value) => value.max(current.unwrap_or(0)),
    };
    if current == Some(value) {
        return Ok(());
    }
    fs::write(&path, value.to_string()).map_err(|source| Error {
        path,
        value,
        source,
    })
}
