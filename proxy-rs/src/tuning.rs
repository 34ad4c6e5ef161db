//! Kernel settings that the proxy's configuration asks for.

use std::{fs, io};

use crate::config::{Config, Mode};
use crate::conntrack;
use crate::model::Node;

const CONNTRACK: &str = "/proc/sys/net/netfilter/nf_conntrack";

#[derive(Debug, thiserror::Error)]
#[error("cannot set {path} to {value}")]
pub(crate) struct Error {
    path: String,
    value: i64,
    source: io::Error,
}

enum Wanted {
    Exactly(i64),
    AtLeast(i64),
}

/// Makes the settings that hold for the whole node, which takes more privileges than the rest of the proxy.
pub(crate) fn tune_node(config: &Config) -> Vec<Error> {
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
        settings.push((format!("{CONNTRACK}_max"), Wanted::AtLeast(entries)));
        settings.push((
            "/sys/module/nf_conntrack/parameters/hashsize".to_owned(),
            Wanted::AtLeast(entries / 4),
        ));
    }
    let numbers = [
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
    for (name, value) in numbers.into_iter().filter(|(_, value)| *value > 0) {
        settings.push((format!("{CONNTRACK}_{name}"), Wanted::Exactly(value as i64)));
    }
    if config.mode == Mode::Iptables && config.network(&Node::default()).loopback_node_ports {
        settings.push((
            "/proc/sys/net/ipv4/conf/all/route_localnet".to_owned(),
            Wanted::Exactly(1),
        ));
    }
    settings
        .into_iter()
        .filter_map(|(path, wanted)| set(path, wanted).err())
        .collect()
}

pub(crate) fn set_oom_score(adjustment: i32) -> Result<(), Error> {
    set(
        "/proc/self/oom_score_adj".to_owned(),
        Wanted::Exactly(adjustment.into()),
    )
}

/// A setting that is right already is not written, so it may be read-only.
fn set(path: String, wanted: Wanted) -> Result<(), Error> {
    let present = fs::read_to_string(&path)
        .ok()
        .and_then(|text| text.trim().parse::<i64>().ok());
    let value = match wanted {
        Wanted::Exactly(value) => value,
        Wanted::AtLeast(value) => value.max(present.unwrap_or(0)),
    };
    if present == Some(value) {
        return Ok(());
    }
    fs::write(&path, value.to_string()).map_err(|source| Error {
        path,
        value,
        source,
    })
}
