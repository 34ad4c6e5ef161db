//! Moves the daemon into `kubeletCgroups`, and processes that have no cgroup into `systemCgroups`.
//!
//! Nothing is taken out of a systemd service, since systemd could then no longer stop all of it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use component::{Tasks, blocking};
use rustix::io::Errno;

use super::backend::CgroupBackend;
use super::cgroupfs::{Cgroupfs, with_path};
use crate::config::Config;
use crate::last_error::LastError;
use crate::machine::{CGROUP_MOUNT, Machine};

const SYNC_PERIOD: Duration = Duration::from_secs(60);
/// The hierarchies of a cgroup v1 host in which systemd keeps track of its units.
const SYSTEMD_HIERARCHIES: [&str; 2] = ["systemd", "unified"];
const INIT_PID: u32 = 1;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("kubeletCgroups: the daemon stays in {0}; set Slice= in that unit instead")]
    InService(String),
    #[error("kubeletCgroups: cannot move the daemon: {0}")]
    MoveDaemon(io::Error),
    #[error("systemCgroups: cannot move processes: {0}")]
    MoveOthers(io::Error),
}

pub(crate) struct ProcessPlacement {
    config: Arc<Config>,
    cgroupfs: Cgroupfs,
    is_v2: bool,
}

impl ProcessPlacement {
    /// Moves the processes now, and again every minute. As upstream, it only logs a failure.
    pub(crate) async fn start(tasks: &Tasks, config: Arc<Config>, machine: &Machine) {
        if config.kubelet_cgroups.is_none() && config.system_cgroups.is_none() {
            return;
        }
        let placement = Arc::new(Self {
            config,
            cgroupfs: Cgroupfs::new(machine),
            is_v2: machine.cgroup_v2,
        });
        let mut last_error = LastError::default();
        placement.clone().sync(&mut last_error).await;
        tasks.spawn("process-cgroups", async move {
            loop {
                tokio::time::sleep(SYNC_PERIOD).await;
                placement.clone().sync(&mut last_error).await;
            }
        });
    }

    async fn sync(self: Arc<Self>, last_error: &mut LastError) {
        let outcome = blocking(move || {
            let daemon = self.move_daemon();
            let others = self.move_others().map_err(Error::MoveOthers);
            others.and(daemon)
        });
        if let Some(error) = last_error.update(outcome.await.err()) {
            tracing::warn!("{error}");
        }
    }

    fn move_daemon(&self) -> Result<(), Error> {
        let Some(cgroup) = &self.config.kubelet_cgroups else {
            return Ok(());
        };
        let memberships = fs::read_to_string("/proc/self/cgroup").map_err(Error::MoveDaemon)?;
        if !must_move(&memberships, cgroup, self.is_v2)? {
            return Ok(());
        }
        self.move_into(cgroup, &[std::process::id()])
            .map_err(Error::MoveDaemon)
    }

    fn move_others(&self) -> io::Result<()> {
        let Some(cgroup) = &self.config.system_cgroups else {
            return Ok(());
        };
        let roots = self.cgroupfs.directories("/")?;
        let members: io::Result<Vec<_>> = roots.iter().map(|root| processes(root)).collect();
        let in_every_root = members?.into_iter().reduce(|one, other| &one & &other);
        let mut pids = Vec::from_iter(in_every_root.unwrap_or_default());
        // A kernel thread has no program.
        pids.retain(|pid| *pid != INIT_PID && fs::read_link(format!("/proc/{pid}/exe")).is_ok());
        self.move_into(cgroup, &pids)
    }

    fn move_into(&self, cgroup: &str, pids: &[u32]) -> io::Result<()> {
        if pids.is_empty() {
            return Ok(());
        }
        self.cgroupfs.create(cgroup)?;
        let directories = self.cgroupfs.directories(cgroup)?;
        for directory in directories
            .iter()
            .filter(|directory| self.may_join(directory))
        {
            let file = directory.join("cgroup.procs");
            for pid in pids {
                match fs::write(&file, pid.to_string()) {
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => {}
                    outcome => outcome.map_err(with_path(&file))?,
                }
            }
        }
        Ok(())
    }

    /// On cgroup v1, a cpuset takes no process until someone has given it CPUs.
    fn may_join(&self, directory: &Path) -> bool {
        let is_systemds = |name| directory.starts_with(Path::new(CGROUP_MOUNT).join(name));
        let has_no_cpus = || {
            fs::read_to_string(directory.join("cpuset.cpus"))
                .is_ok_and(|cpus| cpus.trim().is_empty())
        };
        self.is_v2 || !(SYSTEMD_HIERARCHIES.into_iter().any(is_systemds) || has_no_cpus())
    }
}

fn processes(cgroup: &Path) -> io::Result<BTreeSet<u32>> {
    let file = cgroup.join("cgroup.procs");
    let pids = fs::read_to_string(&file).map_err(with_path(&file))?;
    Ok(pids.lines().filter_map(|pid| pid.parse().ok()).collect())
}

/// Whether a process with this `/proc/self/cgroup` has yet to move to `target`.
fn must_move(memberships: &str, target: &str, is_v2: bool) -> Result<bool, Error> {
    let own = crate::machine::cgroup_in(memberships, is_v2).unwrap_or_default();
    if Path::new("/").join(target) == Path::new(own) {
        Ok(false)
    } else if is_v2 && own.ends_with(".service") {
        Err(Error::InService(own.to_owned()))
    } else {
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_moves_unless_it_is_there_or_would_leave_its_service() {
        let v2 = "0::/system.slice/kubelet.service\n";
        let v1 = "4:memory:/system.slice/kubelet.service\n";
        assert!(matches!(
            must_move(v2, "/runtime", true),
            Err(Error::InService(_))
        ));
        assert!(!must_move(v2, "/system.slice/kubelet.service", true).unwrap());
        assert!(!must_move(v1, "system.slice/kubelet.service", false).unwrap());
        assert!(must_move(v1, "/runtime", false).unwrap());
        assert!(must_move("0::/init\n", "/k3s", true).unwrap());
    }
}
