//! Socket-level load balancing, the fast path of `ebpf` mode. The nftables table serves whatever it does not.

#[cfg(test)]
pub(super) mod fake;
mod node_watcher;

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use component::{Causes, Tasks};

use super::{Difference, DifferenceKind, Error};
use crate::frontends::{Backend, Frontend, FrontendChange, FrontendKind, Masquerade};
use crate::metrics::METRICS;
use crate::model::{IpFamily, NamespacedName, Protocol, TrafficPolicy};
use crate::network::NetworkConfig;

pub(super) struct SocketLoadBalancer {
    maps: ebpf::ServiceMaps,
    /// The programs are attached only once the first full sync has filled their maps.
    unattached_programs: Option<ebpf::Programs>,
    /// The frontends that did not fit in the maps.
    overflow: HashSet<SocketAddr>,
    /// The frontends whose last update failed for another reason, such as a lack of kernel memory.
    failed: HashSet<SocketAddr>,
    bpffs: PathBuf,
}

/// A frontend as the socket programs see it: `connect()` to `address` goes to one of `backends`.
struct SocketFrontend<'a> {
    service: &'a NamespacedName,
    address: SocketAddr,
    backends: Vec<SocketAddr>,
}

impl SocketLoadBalancer {
    pub fn load(options: &ebpf::Options, tasks: &Tasks) -> Result<Self, Error> {
        let object = ebpf::load(options)?;
        node_watcher::start(object.node_maps, tasks)?;
        Ok(Self {
            maps: object.service_maps,
            unattached_programs: Some(object.programs),
            overflow: HashSet::new(),
            failed: HashSet::new(),
            bpffs: options.bpffs.clone(),
        })
    }

    pub fn full_sync(
        &mut self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<(), Error> {
        let mut stale: HashSet<_> = self.maps.frontends()?.into_iter().collect();
        stale.extend(self.overflow.drain());
        stale.extend(self.failed.drain());
        for frontend in socket_frontends(frontends, network) {
            stale.remove(&frontend.address);
            self.set(frontend.address, &frontend.backends, Some(frontend.service));
        }
        for address in stale {
            self.set(address, &[], None);
        }
        if let Some(programs) = &mut self.unattached_programs {
            programs.attach()?;
            self.unattached_programs = None;
        }
        Ok(())
    }

    pub fn partial_sync(&mut self, network: &NetworkConfig, changes: &[FrontendChange]) {
        for change in changes {
            let convert = |frontend| socket_frontend(frontend, network);
            if let Some(new) = change.new.as_deref().and_then(convert) {
                self.set(new.address, &new.backends, Some(new.service));
            } else if let Some(old) = change.old.as_deref().and_then(convert) {
                self.set(old.address, &[], Some(old.service));
            }
        }
    }

    pub fn differences(
        &self,
        network: &NetworkConfig,
        frontends: &[Arc<Frontend>],
    ) -> Result<Vec<Difference>, Error> {
        let key = |address: SocketAddr| ("eBPF map frontends".to_owned(), address.to_string());
        let desired = socket_frontends(frontends, network)
            .filter(|frontend| !frontend.backends.is_empty())
            .filter(|frontend| !self.overflow.contains(&frontend.address))
            .map(|frontend| (key(frontend.address), frontend.backends));
        let actual = self
            .maps
            .frontends()?
            .into_iter()
            .map(|address| (key(address), self.maps.backends(address)));
        let mut differences = Difference::between(desired.collect(), actual.collect(), Vec::eq);
        let missing_link = |program: &str| Difference {
            location: "eBPF links".into(),
            entry: program.into(),
            kind: DifferenceKind::Missing,
        };
        differences.extend(ebpf::missing_links(&self.bpffs).map(missing_link));
        Ok(differences)
    }

    /// With no backends, removes the frontend. `service` is for the log, and is unknown for a stale map entry.
    fn set(
        &mut self,
        address: SocketAddr,
        backends: &[SocketAddr],
        service: Option<&NamespacedName>,
    ) {
        let service = service.map(tracing::field::display);
        match self.maps.set(address, backends) {
            Ok(()) => {
                self.overflow.remove(&address);
                self.failed.remove(&address);
            }
            Err(error) if error.is_map_full() => {
                if self.overflow.is_empty() {
                    tracing::warn!(
                        service,
                        %address,
                        error = %Causes(&error),
                        "leaving frontends to nftables; raise --ebpf-max-backends"
                    );
                }
                self.overflow.insert(address);
                self.failed.remove(&address);
            }
            Err(error) => {
                if self.failed.is_empty() {
                    tracing::warn!(
                        service,
                        %address,
                        error = %Causes(&error),
                        "cannot write a frontend to the eBPF maps"
                    );
                }
                self.failed.insert(address);
                self.overflow.remove(&address);
            }
        }
        METRICS
            .ebpf_frontends_left_out
            .set(self.overflow.len() as i64);
    }
}

fn socket_frontends<'a>(
    frontends: &'a [Arc<Frontend>],
    network: &NetworkConfig,
) -> impl Iterator<Item = SocketFrontend<'a>> {
    frontends
        .iter()
        .filter_map(|frontend| socket_frontend(frontend, network))
}

/// `None` for a frontend that only the nftables table serves.
fn socket_frontend<'a>(
    frontend: &'a Frontend,
    network: &NetworkConfig,
) -> Option<SocketFrontend<'a>> {
    let address = frontend.address;
    match frontend.kind {
        _ if address.protocol != Protocol::Tcp => None,
        FrontendKind::ClusterIp
            if frontend.affinity.is_none() && frontend.masquerade != Masquerade::Always =>
        {
            Some(SocketFrontend {
                service: &frontend.service.name,
                address: address.socket_addr(),
                backends: backend_addresses(frontend).collect(),
            })
        }
        // The nftables table does not serve node ports on loopback, so the programs do.
        FrontendKind::NodePort
            if network.localhost_node_ports && address.family() == IpFamily::V4 =>
        {
            Some(SocketFrontend {
                service: &frontend.service.name,
                address: (Ipv4Addr::LOCALHOST, address.port).into(),
                backends: localhost_node_port_backends(frontend),
            })
        }
        _ => None,
    }
}

fn localhost_node_port_backends(frontend: &Frontend) -> Vec<SocketAddr> {
    let Some(affinity) = frontend.affinity else {
        return backend_addresses(frontend).collect();
    };
    match affinity.internal_traffic_policy {
        // Only the nftables table tracks session affinity, so send the connection through the cluster IP.
        TrafficPolicy::Cluster => vec![affinity.cluster_address.socket_addr()],
        // The cluster IP may have no local endpoint. The node is the only client, so one fixed backend gives affinity.
        TrafficPolicy::Local => backend_addresses(frontend).take(1).collect(),
    }
}

fn backend_addresses(frontend: &Frontend) -> impl Iterator<Item = SocketAddr> {
    frontend.target.backends().iter().map(Backend::socket_addr)
}

#[cfg(test)]
mod tests {
    use super::fake::FakeMaps;
    use super::*;

    #[test]
    fn only_a_full_map_counts_as_overflow() {
        let options = ebpf::Options {
            cgroup_root: PathBuf::new(),
            bpffs: PathBuf::new(),
            max_backends: 1,
        };
        let maps = FakeMaps::new(&options);
        let mut balancer = maps.open(&options);
        let address = "10.96.0.1:80".parse().unwrap();
        let backends = ["10.0.0.1:80", "10.0.0.2:80"].map(|backend| backend.parse().unwrap());

        balancer.set(address, &backends, None);
        assert_eq!(balancer.overflow, [address].into());
        assert!(balancer.failed.is_empty());

        maps.fail_next_insert(libc::ENOMEM);
        balancer.set(address, &backends[..1], None);
        assert!(balancer.overflow.is_empty());
        assert_eq!(balancer.failed, [address].into());

        balancer.set(address, &backends[..1], None);
        assert!(balancer.overflow.is_empty());
        assert!(balancer.failed.is_empty());
    }
}
