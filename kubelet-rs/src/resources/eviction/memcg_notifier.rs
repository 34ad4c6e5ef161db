//! The kernel's notifications of memory pressure in a cgroup: a PSI trigger on v2, and `memory.pressure_level` on v1.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::machine::CGROUP_MOUNT;

/// Fires when tasks have stalled on memory for 20 ms within 2 s, the shortest window that needs no privilege.
const PSI_TRIGGER: &[u8] = b"some 20000 2000000\0";

pub(super) struct MemcgNotifier {
    file: AsyncFd<File>,
    interest: Interest,
}

impl MemcgNotifier {
    /// Opens its files inline, because the blocking pool cannot start a thread on a node that is out of PIDs, and
    /// cgroupfs never waits for a disk.
    pub(super) fn new(cgroup: &str, is_v2: bool) -> io::Result<Self> {
        let (file, interest) = if is_v2 {
            (psi_trigger(cgroup)?, Interest::PRIORITY)
        } else {
            (pressure_level_eventfd(cgroup)?, Interest::READABLE)
        };
        #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
        // SAFETY: the file owns its descriptor, and is never replaced or closed while it is registered.
        let file = unsafe { AsyncFd::register_with_interest(file, interest) }?;
        Ok(Self { file, interest })
    }

    pub(super) async fn notified(&self) {
        let Ok(mut ready) = self.file.ready(self.interest).await else {
            return std::future::pending().await;
        };
        ready.clear_ready();
        if self.interest == Interest::READABLE {
            // Reading resets the eventfd, which is non-blocking.
            let mut counter = [0; size_of::<u64>()];
            self.file.get_ref().read_exact(&mut counter).ok();
        }
    }
}

fn psi_trigger(cgroup: &str) -> io::Result<File> {
    let mut file = File::options()
        .read(true)
        .write(true)
        .open(format!("{CGROUP_MOUNT}{cgroup}/memory.pressure"))?;
    file.write_all(PSI_TRIGGER)?;
    Ok(file)
}

fn pressure_level_eventfd(cgroup: &str) -> io::Result<File> {
    let directory = PathBuf::from(format!("{CGROUP_MOUNT}/memory{cgroup}"));
    let level = File::open(directory.join("memory.pressure_level"))?;
    let counter = File::from(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
    let request = format!("{} {} medium", counter.as_raw_fd(), level.as_raw_fd());
    fs::write(directory.join("cgroup.event_control"), request)?;
    Ok(counter)
}
