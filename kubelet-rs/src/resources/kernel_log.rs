//! Reads from the kernel log in which cgroups a process was killed for want of memory.
//!
//! The runtime can miss a kill, and a container's own counter goes with its cgroup. The log outlasts both, under either
//! version of cgroups.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Mutex, PoisonError};

use nix::fcntl::OFlag;
use tracing::info;

const PATH: &str = "/dev/kmsg";
/// The kernel refuses a read that is too short for the next record. None is longer than this.
const MAX_RECORD_BYTES: usize = 8192;
/// The kernel reports at most 10 kills in 5 seconds, so this reaches back two minutes or more.
const REMEMBERED_KILLS: usize = 256;

pub(crate) struct KernelLog {
    /// None where the log may not be read, as in a user namespace.
    device: Option<File>,
    /// The victims' cgroups, oldest first.
    victims: Mutex<VecDeque<String>>,
}

impl KernelLog {
    pub(crate) fn open() -> Self {
        let device = File::options()
            .read(true)
            .custom_flags(OFlag::O_NONBLOCK.bits())
            .open(PATH)
            .inspect_err(|error| {
                info!(%error, "cannot read {PATH}, so an OOM kill that the runtime misses has no event");
            });
        Self {
            device: device.ok(),
            victims: Mutex::default(),
        }
    }

    /// Every runtime names a container's cgroup after its ID. Reads only what the log has gained since the last call.
    pub(crate) fn shows_oom_kill_in(&self, container_id: &str) -> bool {
        let mut victims = self.victims.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = &self.device {
            read_victims(device, &mut victims);
        }
        victims.iter().any(|cgroup| cgroup.contains(container_id))
    }
}

/// Each read gives one record, and fails once there is none.
fn read_victims(mut device: &File, victims: &mut VecDeque<String>) {
    let mut buffer = [0; MAX_RECORD_BYTES];
    loop {
        let record = match device.read(&mut buffer) {
            Ok(length @ 1..) => String::from_utf8_lossy(&buffer[..length]),
            // Records were overwritten before they were read. The next read gives the oldest that is left.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
            Ok(0) | Err(_) => return,
        };
        if let Some(cgroup) = victim_cgroup(&record) {
            if victims.len() == REMEMBERED_KILLS {
                victims.pop_front();
            }
            victims.push_back(cgroup.to_owned());
        }
    }
}

/// A report also names the cpuset of the process that asked for memory, which may be in another container. The kernel
/// writes a report in pieces, so another message can part this field from the report's beginning.
fn victim_cgroup(record: &str) -> Option<&str> {
    let (_, rest) = record.split_once(",task_memcg=")?;
    rest.split([',', '\n']).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cgroup_of_a_victim_is_taken_from_a_record() {
        let head =
            "6,812,22605091240,-;oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=asker";
        let tail = "task_memcg=/pod/victim,task=dd,pid=3075,uid=0\n";
        for scope in ["oom_memcg=/pod", "global_oom"] {
            let record = format!("{head},mems_allowed=0,2,{scope},{tail}");
            assert_eq!(victim_cgroup(&record), Some("/pod/victim"));
        }
        assert_eq!(victim_cgroup(head), None);
        let continued = "4,814,22605091241,c;,task_memcg=/pod/victim\n";
        assert_eq!(victim_cgroup(continued), Some("/pod/victim"));
    }
}
