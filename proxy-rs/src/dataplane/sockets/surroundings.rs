//! Keeps the socket programs told of the node's addresses, and of which network namespaces are its pods'.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;

use component::{Causes, Tasks};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::dataplane::Error;
use crate::network::local_addresses;

const MOUNTS: &str = "/proc/self/mountinfo";

/// A namespace's inode number, and where it is mounted, which tells it from an earlier one with that number.
type Namespace = (u32, String);

struct Follower {
    maps: ebpf::Surroundings,
    namespaces: BTreeSet<Namespace>,
}

/// Fills the maps now, and keeps them so from a task.
pub(super) fn follow(maps: ebpf::Surroundings, tasks: &Tasks) -> Result<(), Error> {
    let mounts = File::open(MOUNTS).and_then(|file| register(file.into(), Interest::PRIORITY));
    let (mounts, addresses) = (
        mounts.map_err(Error::Surroundings)?,
        address_changes().map_err(Error::Surroundings)?,
    );
    let mut follower = Follower {
        maps,
        namespaces: BTreeSet::new(),
    };
    follower.read_addresses()?;
    follower.read_namespaces()?;
    tasks.spawn("socket-maps", async move {
        loop {
            let outcome = tokio::select! {
                Ok(mut changed) = mounts.ready(Interest::PRIORITY) => {
                    changed.clear_ready();
                    follower.read_namespaces()
                }
                Ok(mut changed) = addresses.readable() => {
                    changed.clear_ready();
                    while net::recv(&addresses, &mut [0; 1], RecvFlags::empty()) != Err(rustix::io::Errno::AGAIN) {}
                    follower.read_addresses()
                }
                else => return,
            };
            if let Err(error) = outcome {
                tracing::warn!(error = %Causes(&error), "cannot tell the socket programs of a change on the node");
            }
        }
    });
    Ok(())
}

fn address_changes() -> io::Result<AsyncFd<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::bind(
        &socket,
        &SocketAddrNetlink::new(
            0,
            (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32,
        ),
    )?;
    register(socket, Interest::READABLE)
}

#[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
fn register(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

impl Follower {
    fn read_addresses(&mut self) -> Result<(), Error> {
        Ok(self
            .maps
            .set_node_addresses(&local_addresses().map_err(Error::Surroundings)?)?)
    }

    fn read_namespaces(&mut self) -> Result<(), Error> {
        let mounts = fs::read(MOUNTS).map_err(Error::Surroundings)?;
        let present: BTreeSet<_> = String::from_utf8_lossy(&mounts)
            .lines()
            .filter_map(pod_namespace)
            .collect();
        for (inode, _) in self
            .namespaces
            .extract_if(.., |known| !present.contains(known))
        {
            self.maps.remove_pod_namespace(inode)?;
        }
        for namespace in present {
            if !self.namespaces.contains(&namespace) {
                self.maps.add_pod_namespace(namespace.0)?;
                self.namespaces.insert(namespace);
            }
        }
        Ok(())
    }
}

/// A runtime mounts each pod's namespace in a folder called `netns`: containerd as `cni-UUID`, CRI-O as `UUID`.
fn pod_namespace(mount: &str) -> Option<Namespace> {
    let mut fields = mount.split(' ').skip(3);
    let inode = fields
        .next()?
        .strip_prefix("net:[")?
        .strip_suffix(']')?
        .parse()
        .ok()?;
    let (_, name) = fields.next()?.rsplit_once("/netns/")?;
    let id = name.strip_prefix("cni-").unwrap_or(name);
    id.split('-')
        .map(str::len)
        .eq([8, 4, 4, 4, 12])
        .then(|| (inode, id.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_runtimes_namespaces_are_pods() {
        let id = "0a1b2c3d-0000-1111-2222-333344445555";
        let inode = |root: &str, path: &str| {
            pod_namespace(&format!("9 8 0:4 {root} {path} rw - nsfs nsfs rw")).map(|found| found.0)
        };
        assert_eq!(
            inode("net:[4026532001]", &format!("/run/netns/cni-{id}")),
            Some(4026532001)
        );
        assert_eq!(inode("net:[7]", &format!("/var/run/netns/{id}")), Some(7));
        assert_eq!(inode("net:[7]", "/run/netns/blue"), None);
        assert_eq!(inode("net:[7]", "/run/docker/netns/0a1b2c3d4e5f"), None);
        assert_eq!(inode("uts:[7]", &format!("/run/netns/{id}")), None);
    }
}
