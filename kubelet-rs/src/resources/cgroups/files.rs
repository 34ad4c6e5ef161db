//! Cgroups as folders and files, in v1's many hierarchies or v2's one. All of it blocks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};

use super::{Limits, Tree};
use crate::machine::units::page_size_name;
use crate::machine::{CGROUP_MOUNT, Machine};

pub(crate) struct Cgroupfs {
    mount: PathBuf,
    is_v2: bool,
}

impl Tree for Cgroupfs {
    /// Makes the folder in every hierarchy: upstream restarts a pod whose cgroup is missing from any.
    fn create(&self, path: &str) -> io::Result<()> {
        for folder in self.folders(path)? {
            fs::create_dir_all(&folder).map_err(naming(&folder))?;
        }
        if self.is_v2 {
            let mut parents: Vec<_> = Path::new(path.trim_start_matches('/'))
                .ancestors()
                .skip(1)
                .collect();
            parents.reverse();
            for parent in parents.into_iter().map(|parent| self.mount.join(parent)) {
                for controller in
                    fs::read_to_string(parent.join("cgroup.controllers"))?.split_whitespace()
                {
                    // One that cannot be handed down shows when its limit is written.
                    fs::write(
                        parent.join("cgroup.subtree_control"),
                        format!("+{controller}"),
                    )
                    .ok();
                }
            }
        }
        Ok(())
    }

    fn write(&self, path: &str, limits: &Limits) -> io::Result<()> {
        for (file, value) in self.settings(limits) {
            let controller = file
                .split('.')
                .next()
                .filter(|_| !self.is_v2)
                .unwrap_or_default();
            let file = self
                .mount
                .join(controller)
                .join(path.trim_start_matches('/'))
                .join(&file);
            // Without that controller no page can be counted, and the kernel is often built without it.
            let is_optional = file.to_string_lossy().contains("/hugetlb.");
            if !is_optional || file.exists() {
                fs::write(&file, value).map_err(naming(&file))?;
            }
        }
        Ok(())
    }

    /// If a process is in the way, it is killed, so that a later try succeeds.
    fn remove(&self, path: &str) -> io::Result<()> {
        let folders = self
            .folders(path)?
            .into_iter()
            .flat_map(|top| walkdir::WalkDir::new(top).contents_first(true));
        for folder in folders.flatten().filter(|entry| entry.file_type().is_dir()) {
            match fs::remove_dir(folder.path()) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    kill_processes(folder.path());
                    return Err(naming(folder.path())(error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn children(&self, path: &str) -> io::Result<Vec<String>> {
        let entries = self
            .folders(path)?
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(folders
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect())
    }
}

impl Cgroupfs {
    pub(crate) fn of(machine: &Machine) -> Self {
        Self {
            mount: CGROUP_MOUNT.into(),
            is_v2: machine.cgroup_v2,
        }
    }

    fn folders(&self, path: &str) -> io::Result<Vec<PathBuf>> {
        let path = path.trim_start_matches('/');
        if self.is_v2 {
            return Ok(vec![self.mount.join(path)]);
        }
        let hierarchies = fs::read_dir(&self.mount)?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(hierarchies
            .map(|entry| entry.path())
            .filter(|top| top.join("cgroup.procs").exists())
            .map(|top| top.join(path))
            .collect())
    }

    fn settings(&self, limits: &Limits) -> Vec<(String, String)> {
        let text = |number: Option<i64>| number.map(|number| number.to_string());
        let quota = limits.cpu_quota;
        let (fixed, huge_page_file) = if self.is_v2 {
            let maximum = quota.map(|quota| {
                format!(
                    "{} {}",
                    text(quota.runtime).unwrap_or("max".to_owned()),
                    quota.period
                )
            });
            (
                vec![
                    ("cpu.weight", text(limits.cpu_weight())),
                    ("cpu.max", maximum),
                    ("memory.max", text(limits.memory)),
                ],
                "max",
            )
        } else {
            let cpu_and_memory = vec![
                ("cpu.shares", text(limits.cpu_shares)),
                ("cpu.cfs_period_us", text(quota.map(|quota| quota.period))),
                (
                    "cpu.cfs_quota_us",
                    text(quota.map(|quota| quota.runtime.unwrap_or(-1))),
                ),
                ("memory.limit_in_bytes", text(limits.memory)),
            ];
            (cpu_and_memory, "limit_in_bytes")
        };
        let fixed = fixed
            .into_iter()
            .chain([("pids.max", text(limits.pids))])
            .filter_map(|(file, value)| Some((file.to_owned(), value?)));
        let huge_pages = limits.huge_pages.iter().map(|(size, bytes)| {
            (
                format!("hugetlb.{}.{huge_page_file}", page_size_name(*size)),
                bytes.to_string(),
            )
        });
        fixed.chain(huge_pages).collect()
    }
}

/// A start that times out can leave a process of runc's behind, which the runtime no longer knows.
fn kill_processes(cgroup: &Path) {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for process in listed
        .lines()
        .filter_map(|line| Pid::from_raw(line.parse().ok()?))
    {
        kill_process(process, Signal::KILL).ok();
    }
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::units::CpuQuota;

    #[test]
    fn each_version_has_its_own_files_and_scale() {
        let cpu_quota = Some(CpuQuota {
            period: 100_000,
            runtime: Some(50_000),
        });
        let limits = Limits {
            cpu_shares: Some(1024),
            cpu_quota,
            huge_pages: vec![(2 << 20, 0)],
            ..Limits::default()
        };
        let settings = |is_v2| {
            let pairs = Cgroupfs {
                mount: PathBuf::new(),
                is_v2,
            }
            .settings(&limits);
            pairs
                .into_iter()
                .map(|(file, value)| format!("{file}={value}"))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            settings(true),
            ["cpu.weight=39", "cpu.max=50000 100000", "hugetlb.2MB.max=0"]
        );
        assert_eq!(
            settings(false),
            [
                "cpu.shares=1024",
                "cpu.cfs_period_us=100000",
                "cpu.cfs_quota_us=50000",
                "hugetlb.2MB.limit_in_bytes=0"
            ]
        );
    }
}
