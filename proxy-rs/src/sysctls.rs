//! Sets the sysctls, module parameters and OOM score that the configuration asks for. Every function blocks.

use std::{fs, io};

use component::Causes;
use component::features::Release;

use crate::config::{Config, ProxyMode};
use crate::conntrack;

const CONNTRACK_SYSCTL_PREFIX: &str = "/proc/sys/net/netfilter/nf_conntrack";
/// The ratio of `nf_conntrack_max` to `hashsize` that kube-proxy uses.
const ENTRIES_PER_HASH_BUCKET: i64 = 4;
/// From 1.36, the most that `maxPerCore` can add up to.
const MAX_SCALED_CONNTRACK_ENTRIES: i64 = 1 << 20;
const ARP_IGNORE_OTHER_INTERFACES: i64 = 1;
const ARP_ANNOUNCE_BEST_ADDRESS: i64 = 2;

#[derive(Debug, thiserror::Error)]
#[error("cannot set {path} to {value}")]
struct Error {
    path: String,
    value: i64,
    source: io::Error,
}

enum Desired {
    Exactly(i64),
    AtLeast(i64),
}

/// Applies the node-wide settings, and warns of those that fail. This needs more privileges than the rest of the proxy.
pub(crate) fn apply_node_settings(config: &Config) {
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
        let entries = conntrack_max(
            i64::from(conntrack.max_per_core) * cores,
            conntrack.min.into(),
            config.features.release,
        );
        // A node in a container, as on kind, cannot raise the limit. The hash table is then its host's too.
        if set_or_warn(
            format!("{CONNTRACK_SYSCTL_PREFIX}_max"),
            Desired::AtLeast(entries),
        ) {
            settings.push((
                "/sys/module/nf_conntrack/parameters/hashsize".to_owned(),
                Desired::AtLeast(entries / ENTRIES_PER_HASH_BUCKET),
            ));
        }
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
        // Otherwise a segment outside the window is not translated, and its receiver resets the connection.
        ("tcp_be_liberal", 1),
    ];
    // Zero means that the kernel's value is left as it is.
    for (name, value) in sysctls.into_iter().filter(|(_, value)| *value > 0) {
        settings.push((
            format!("{CONNTRACK_SYSCTL_PREFIX}_{name}"),
            Desired::Exactly(value as i64),
        ));
    }
    if config.mode == ProxyMode::Iptables && config.serves_localhost_node_ports() {
        settings.push((
            "/proc/sys/net/ipv4/conf/all/route_localnet".to_owned(),
            Desired::Exactly(1),
        ));
    }
    let ipv4 = |name, value| {
        (
            format!("/proc/sys/net/ipv4/{name}"),
            Desired::Exactly(value),
        )
    };
    if config.mode == ProxyMode::Ipvs {
        settings.push(ipv4("ip_forward", 1));
    }
    if config.strict_arp {
        settings.push(ipv4("conf/all/arp_ignore", ARP_IGNORE_OTHER_INTERFACES));
        settings.push(ipv4("conf/all/arp_announce", ARP_ANNOUNCE_BEST_ADDRESS));
    }
    for (path, desired) in settings {
        set_or_warn(path, desired);
    }
}

/// As upstream's `getConntrackMax`.
fn conntrack_max(scaled: i64, min: i64, release: Release) -> i64 {
    if release >= Release::V1_36 && scaled > MAX_SCALED_CONNTRACK_ENTRIES {
        MAX_SCALED_CONNTRACK_ENTRIES
    } else {
        scaled.max(min)
    }
}

pub(crate) fn is_conntrack_liberal() -> bool {
    read(&format!("{CONNTRACK_SYSCTL_PREFIX}_tcp_be_liberal")).is_some_and(|value| value != 0)
}

pub(crate) fn set_oom_score_adj(adjustment: i32) {
    set_or_warn(
        "/proc/self/oom_score_adj".to_owned(),
        Desired::Exactly(adjustment.into()),
    );
}

/// Returns whether the setting holds.
fn set_or_warn(path: String, desired: Desired) -> bool {
    set(path, desired)
        .inspect_err(|error| tracing::warn!(error = %Causes(error), "going on without a setting"))
        .is_ok()
}

fn read(path: &str) -> Option<i64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Skips the write if the value is already right, because the file may be read-only in a container.
fn set(path: String, desired: Desired) -> Result<(), Error> {
    let current = read(&path);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_conntrack_table_of_many_cores_is_capped_from_1_36() {
        let of_64_cores = 64 * 32768;
        assert_eq!(conntrack_max(of_64_cores, 0, Release::V1_35), of_64_cores);
        assert_eq!(conntrack_max(of_64_cores, 0, Release::V1_36), 1_048_576);
        assert_eq!(conntrack_max(32768, 4_000_000, Release::V1_36), 4_000_000);
    }
}
