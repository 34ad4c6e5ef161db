//! Manages cgroups through the cgroup filesystem, on v1 and v2. Everything here blocks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::process::{Pid, Signal, kill_process};

use super::backend::CgroupBackend;
use super::limits::CgroupLimits;
use crate::machine::cgroup_values::page_size_name;
use crate::machine::memory_qos::MemoryControls;
use crate::machine::{CGROUP_MOUNT, Machine};

/// The value of `cpu.cfs_quota_us` for no limit.
const NO_CFS_QUOTA: i64 = -1;

pub(crate) struct Cgroupfs {
    mount: PathBuf,
    is_v2: bool,
}

impl CgroupBackend for Cgroupfs {
    /// Creates the cgroup in every hierarchy, because upstream restarts a pod whose cgroup is missing from any.
    fn create(&self, path: &str) -> io::Result<()> {
        for directory in self.directories(path)? {
            fs::create_dir_all(&directory).map_err(with_path(&directory))?;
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
                    // If a controller cannot be enabled, writing its limit reports the error later.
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

    fn set_limits(&self, path: &str, limits: &CgroupLimits) -> io::Result<()> {
        for (file, value) in self.limit_files(path, limits) {
            // Many kernels are built without the hugetlb controller, so its files may be missing.
            let is_optional = file.to_string_lossy().contains("/hugetlb.");
            if !is_optional || file.exists() {
                fs::write(&file, value).map_err(with_path(&file))?;
            }
        }
        Ok(())
    }

    fn memory_usage(&self, path: &str) -> io::Result<i64> {
        let name = if self.is_v2 {
            "memory.current"
        } else {
            "memory.usage_in_bytes"
        };
        read_bytes(&self.file(path, name))
    }

    fn memory_controls(&self, path: &str) -> io::Result<MemoryControls> {
        let read = |name| read_bytes(&self.file(path, name)).map(Some);
        Ok(MemoryControls {
            min: read("memory.min")?,
            low: read("memory.low")?,
            high: read("memory.high")?,
        })
    }

    /// If a cgroup cannot be removed, this kills its processes and fails, so that a retry can succeed.
    fn remove(&self, path: &str) -> io::Result<()> {
        let directories = self
            .directories(path)?
            .into_iter()
            .flat_map(|root| walkdir::WalkDir::new(root).contents_first(true));
        for directory in directories
            .flatten()
            .filter(|entry| entry.file_type().is_dir())
        {
            match fs::remove_dir(directory.path()) {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    kill_processes(directory.path());
                    return Err(with_path(directory.path())(error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn children(&self, path: &str) -> io::Result<Vec<String>> {
        let entries = self
            .directories(path)?
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(directories
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect())
    }
}

impl Cgroupfs {
    pub(crate) fn new(machine: &Machine) -> Self {
        Self {
            mount: CGROUP_MOUNT.into(),
            is_v2: machine.cgroup_v2,
        }
    }

    /// The cgroup's directory in each hierarchy.
    pub(super) fn directories(&self, path: &str) -> io::Result<Vec<PathBuf>> {
        let path = path.trim_start_matches('/');
        if self.is_v2 {
            return Ok(vec![self.mount.join(path)]);
        }
        let hierarchies = fs::read_dir(&self.mount)?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        Ok(hierarchies
            .map(|entry| entry.path())
            .filter(|root| root.join("cgroup.procs").exists())
            .map(|root| root.join(path))
            .collect())
    }

    /// On cgroup v1, a file's name begins with that of its hierarchy.
    fn file(&self, path: &str, name: &str) -> PathBuf {
        let hierarchy = name.split('.').next().filter(|_| !self.is_v2);
        let root = self.mount.join(hierarchy.unwrap_or_default());
        root.join(path.trim_start_matches('/')).join(name)
    }

    /// The files to write, each with its value.
    pub(super) fn limit_files(&self, path: &str, limits: &CgroupLimits) -> Vec<(PathBuf, String)> {
        let locate = |(name, value): (String, String)| (self.file(path, &name), value);
        self.settings(limits).into_iter().map(locate).collect()
    }

    /// The same by their names.
    fn settings(&self, limits: &CgroupLimits) -> Vec<(String, String)> {
        let text = |number: Option<i64>| number.map(|number| number.to_string());
        let quota = limits.cpu_quota;
        let cpu_and_memory = if self.is_v2 {
            let cpu_max = quota.map(|quota| {
                let runtime = text(quota.quota).unwrap_or("max".to_owned());
                format!("{runtime} {}", quota.period)
            });
            vec![
                ("cpu.weight", text(limits.cpu_weight())),
                ("cpu.max", cpu_max),
                ("memory.max", text(limits.memory)),
            ]
        } else {
            let cfs_quota = quota.map(|quota| quota.quota.unwrap_or(NO_CFS_QUOTA));
            vec![
                ("cpu.shares", text(limits.cpu_shares)),
                ("cpu.cfs_period_us", text(quota.map(|quota| quota.period))),
                ("cpu.cfs_quota_us", text(cfs_quota)),
                ("memory.limit_in_bytes", text(limits.memory)),
            ]
        };
        let fixed = cpu_and_memory
            .into_iter()
            .chain([("pids.max", text(limits.pids))])
            .filter_map(|(file, value)| Some((file.to_owned(), value?)));
        let huge_page_file = if self.is_v2 { "max" } else { "limit_in_bytes" };
        let huge_pages = limits.huge_pages.iter().map(|(size, bytes)| {
            (
                format!("hugetlb.{}.{huge_page_file}", page_size_name(*size)),
                bytes.to_string(),
            )
        });
        let memory_controls = limits.memory_controls.files();
        fixed.chain(memory_controls).chain(huge_pages).collect()
    }
}

fn read_bytes(file: &Path) -> io::Result<i64> {
    match fs::read_to_string(file).map_err(with_path(file))?.trim() {
        "max" => Ok(i64::MAX),
        number => number.parse().map_err(io::Error::other),
    }
}

/// A container start that times out can leave a runc process behind, which the runtime no longer tracks.
fn kill_processes(cgroup: &Path) {
    let procs = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in procs
        .lines()
        .filter_map(|line| Pid::from_raw(line.parse().ok()?))
    {
        kill_process(pid, Signal::KILL).ok();
    }
}

pub(super) fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::cgroup_values::CpuQuota;

    #[test]
    fn limits_map_to_the_files_of_each_cgroup_version() {
        let cpu_quota = Some(CpuQuota {
            period: 100_000,
            quota: Some(50_000),
        });
        let limits = CgroupLimits {
            cpu_shares: Some(1024),
            cpu_quota,
            huge_pages: vec![(2 << 20, 0)],
            ..CgroupLimits::default()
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
