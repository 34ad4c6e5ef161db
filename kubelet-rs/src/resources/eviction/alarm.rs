//! Has the kernel tell us when it struggles to find memory for a cgroup.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::event::{EventfdFlags, eventfd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::machine::CGROUP_MOUNT;

pub(super) struct Alarm {
    file: AsyncFd<File>,
    interest: Interest,
}

impl Alarm {
    pub(super) fn set(cgroup: &str, is_v2: bool) -> io::Result<Self> {
        let (file, interest) = if is_v2 {
            let mut stalls = File::options()
                .read(true)
                .write(true)
                .open(format!("{CGROUP_MOUNT}{cgroup}/memory.pressure"))?;
            // Tasks have waited 20 ms for memory within 2 s, the shortest window that needs no privilege.
            stalls.write_all(b"some 20000 2000000\0")?;
            (stalls, Interest::PRIORITY)
        } else {
            let folder = format!("{CGROUP_MOUNT}/memory{cgroup}");
            let level = File::open(Path::new(&folder).join("memory.pressure_level"))?;
            let counter = File::from(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
            let request = format!("{} {} medium", counter.as_raw_fd(), level.as_raw_fd());
            fs::write(Path::new(&folder).join("cgroup.event_control"), request)?;
            (counter, Interest::READABLE)
        };
        #[expect(unsafe_code, reason = "tokio has no safe way to wait on a descriptor")]
        // SAFETY: the file owns its descriptor, and is never replaced or closed while it is registered.
        let file = unsafe { AsyncFd::register_with_interest(file, interest) }?;
        Ok(Self { file, interest })
    }

    pub(super) async fn rings(&self) {
        let Ok(mut ready) = self.file.ready(self.interest).await else {
            return std::future::pending().await;
        };
        ready.clear_ready();
        if self.interest == Interest::READABLE {
            self.file.get_ref().read_exact(&mut [0; 8]).ok();
        }
    }
}
