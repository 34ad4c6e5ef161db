//! The machine that the kubelet runs on: its capacity, kernel features and addresses.

pub(crate) mod addresses;
mod allocatable;
pub(crate) mod cgroup_values;
mod conditions;
pub(crate) mod host;
mod kernel_file;
pub(crate) mod lock_file;
pub(crate) mod memory_qos;
mod netlink;
mod system_info;
pub(crate) mod systemd;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::NodeSystemInfo;
use nix::unistd::{SysconfVar, sysconf};

pub(crate) use self::allocatable::{eviction_threshold, reserved};
use self::cgroup_values::MILLICORES_PER_CORE;
pub(crate) use self::conditions::{NodeConditions, NodePressure};
use self::kernel_file::read_trimmed;
pub(crate) use self::system_info::architecture;
use crate::config::Config;
use crate::quantity::{self, ResourceList};
use crate::spec::resources::ResourceAmounts;
use crate::spec::resources::to_resource_list;

pub(crate) const CGROUP_MOUNT: &str = "/sys/fs/cgroup";
const SYSTEM_DEVICES_DIR: &str = "/sys/devices/system";
/// The kernel's default for `pid_max`.
const DEFAULT_PID_MAX: i64 = 32_768;
const DEFAULT_PAGE_SIZE: i64 = 4096;
const BYTES_PER_KIB: i64 = 1024;

/// What the kubelet reads of the machine once, at its start.
#[derive(Clone, Debug)]
pub(crate) struct Machine {
    pub(crate) capacity: ResourceAmounts,
    /// The capacity, less the reservations and the hard eviction thresholds.
    pub(crate) allocatable: ResourceAmounts,
    /// The swap capacity in bytes.
    pub(crate) swap_capacity: i64,
    /// The lower of `pid_max` and `threads-max`.
    pub(crate) max_pids: i64,
    /// In bytes.
    pub(crate) page_size: i64,
    pub(crate) cgroup_v2: bool,
    /// Whether the memory cgroup controller can limit swap.
    pub(crate) has_swap_controller: bool,
    pub(crate) has_apparmor: bool,
    /// Whether the kubelet itself is in a user namespace, as on a rootless node.
    pub(crate) is_in_user_namespace: bool,
    /// The CPUs' `thermal_throttle` directories. Containers have them masked, since the counters are a side channel.
    pub(crate) thermal_paths: Vec<String>,
    /// Where sysfs describes the CPUs and the NUMA nodes.
    pub(crate) system_devices_dir: PathBuf,
    /// The Node's `status.nodeInfo`, without the runtime's version.
    pub(crate) system_info: NodeSystemInfo,
}

impl Machine {
    /// Blocks.
    pub(crate) fn read(config: &Config) -> io::Result<Self> {
        let meminfo = fs::read_to_string("/proc/meminfo")?;
        let swap_capacity = meminfo_bytes(&meminfo, "SwapTotal:");
        let capacity = capacity(config, meminfo_bytes(&meminfo, "MemTotal:"))?;
        let cgroup_v2 = Path::new(CGROUP_MOUNT).join("cgroup.controllers").exists();
        let pid_limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"]
            .into_iter()
            .filter_map(|file| read_trimmed(file).parse().ok());
        let is_in_user_namespace = is_nested_uid_map(fs::read_to_string("/proc/self/uid_map").ok());
        Ok(Self {
            allocatable: allocatable::from_capacity(&capacity, config),
            capacity,
            swap_capacity,
            max_pids: pid_limits.min().unwrap_or(DEFAULT_PID_MAX),
            page_size: sysconf(SysconfVar::PAGE_SIZE)?.unwrap_or(DEFAULT_PAGE_SIZE),
            cgroup_v2,
            has_swap_controller: has_swap_controller(cgroup_v2),
            has_apparmor: Path::new("/sys/kernel/security/apparmor").exists()
                && read_trimmed("/sys/module/apparmor/parameters/enabled") == "Y",
            is_in_user_namespace,
            thermal_paths: thermal_paths(&Path::new(SYSTEM_DEVICES_DIR).join("cpu")),
            system_devices_dir: SYSTEM_DEVICES_DIR.into(),
            system_info: system_info::read(config.features, swap_capacity, is_in_user_namespace),
        })
    }

    /// The memory capacity in bytes.
    pub(crate) fn memory(&self) -> i64 {
        self.capacity.get("memory").copied().unwrap_or(0)
    }

    /// The memory capacity less the reservations. Unlike what is allocatable, it includes the eviction threshold.
    pub(crate) fn unreserved_memory(&self, config: &Config) -> i64 {
        (self.memory() - reserved(config, "memory")).max(0)
    }

    /// The memory that is set aside as huge pages, in bytes.
    pub(crate) fn huge_page_bytes(&self) -> i64 {
        allocatable::huge_page_bytes(&self.capacity)
    }

    /// The name of each `hugepages-` resource, with its page size in bytes.
    pub(crate) fn huge_page_sizes(&self) -> impl Iterator<Item = (&str, i64)> {
        self.capacity.keys().filter_map(|name| {
            Some((
                name.as_str(),
                quantity::parse(name.strip_prefix("hugepages-")?).ok()?,
            ))
        })
    }

    pub(crate) fn allocatable_quantities(&self) -> ResourceList {
        to_resource_list(&self.allocatable)
    }
}

/// Zero if `/proc/meminfo` has no such line.
fn meminfo_bytes(meminfo: &str, key: &str) -> i64 {
    let parse = |line: &str| {
        line.strip_prefix(key)?
            .trim()
            .strip_suffix(" kB")?
            .parse::<i64>()
            .ok()
    };
    meminfo
        .lines()
        .find_map(parse)
        .map_or(0, |kib| kib * BYTES_PER_KIB)
}

fn capacity(config: &Config, memory: i64) -> io::Result<ResourceAmounts> {
    let cores = fs::read_to_string("/proc/stat")?
        .lines()
        .filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "))
        .count() as i64;
    let pods_by_cores = Some(i64::from(config.pods_per_core) * cores).filter(|pods| *pods > 0);
    let pods = pods_by_cores
        .unwrap_or(i64::MAX)
        .min(config.max_pods.into());
    let mut capacity = ResourceAmounts::from([
        ("cpu".to_owned(), cores * MILLICORES_PER_CORE),
        ("memory".to_owned(), memory),
        ("pods".to_owned(), pods),
    ]);
    capacity.extend(huge_page_capacity());
    if config.local_storage_capacity_isolation {
        let disk = rustix::fs::statvfs(&config.root_dir)?;
        capacity.insert(
            "ephemeral-storage".to_owned(),
            i64::try_from(disk.f_blocks * disk.f_frsize).unwrap_or(i64::MAX),
        );
    }
    Ok(capacity)
}

/// The cgroup of a process with this `/proc/PID/cgroup`. On cgroup v1 it is that of the memory controller.
pub(crate) fn cgroup_in(memberships: &str, cgroup_v2: bool) -> Option<&str> {
    let hierarchy = if cgroup_v2 { "::" } else { ":memory:" };
    let mut lines = memberships.lines();
    lines.find_map(|line| Some(line.split_once(hierarchy)?.1))
}

/// On cgroup v2 this looks in the kubelet's own cgroup, because the root cgroup has no `memory.swap.max`.
fn has_swap_controller(cgroup_v2: bool) -> bool {
    let limit_file = match cgroup_in(&read_trimmed("/proc/self/cgroup"), cgroup_v2) {
        Some(cgroup) if cgroup_v2 => format!("{CGROUP_MOUNT}{cgroup}/memory.swap.max"),
        _ => format!("{CGROUP_MOUNT}/memory/memory.memsw.limit_in_bytes"),
    };
    Path::new(&limit_file).exists()
}

/// The initial user namespace maps every ID to itself. A kernel without user namespaces has no map.
fn is_nested_uid_map(uid_map: Option<String>) -> bool {
    uid_map.is_some_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
}

fn thermal_paths(cpus: &Path) -> Vec<String> {
    let entries = fs::read_dir(cpus).into_iter().flatten().flatten();
    let paths = entries
        .map(|cpu| cpu.path().join("thermal_throttle"))
        .filter(|path| path.exists());
    let mut paths: Vec<_> = paths.map(|path| path.display().to_string()).collect();
    paths.sort();
    paths
}

fn huge_page_capacity() -> impl Iterator<Item = (String, i64)> {
    fs::read_dir("/sys/kernel/mm/hugepages")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|pool| {
            let size = pool
                .file_name()
                .to_str()?
                .strip_prefix("hugepages-")?
                .strip_suffix("kB")?
                .parse::<i64>()
                .ok()?
                * BYTES_PER_KIB;
            let count: i64 = read_trimmed(pool.path().join("nr_hugepages"))
                .parse()
                .ok()?;
            Some((
                format!("hugepages-{}", quantity::from_amount("memory", size).0),
                size * count,
            ))
        })
}

pub(crate) fn has_selinux() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_identity_map_is_the_initial_user_namespace() {
        let is_nested = |map: &str| is_nested_uid_map(Some(map.to_owned()));
        assert!(!is_nested("         0          0 4294967295\n"));
        assert!(is_nested("0 1000 1\n1 100000 65536\n"));
        assert!(!is_nested_uid_map(None));
    }

    #[test]
    fn only_thermal_counters_that_exist_are_listed() {
        let cpus = tempfile::tempdir().unwrap();
        for directory in ["cpu0/thermal_throttle", "cpu1", "cpufreq"] {
            fs::create_dir_all(cpus.path().join(directory)).unwrap();
        }
        assert_eq!(
            thermal_paths(cpus.path()),
            [format!("{}/cpu0/thermal_throttle", cpus.path().display())]
        );
    }
}
