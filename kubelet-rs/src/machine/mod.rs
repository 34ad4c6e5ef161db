//! The machine: what it has, and what of that is left for pods.

pub(crate) mod addresses;
pub(crate) mod host;
mod strain;
pub(crate) mod systemd;
pub(crate) mod units;

use std::fs;
use std::io;
use std::path::Path;

use k8s_openapi::api::core::v1::{NodeSwapStatus, NodeSystemInfo};

pub(crate) use self::strain::{Pressure, Strain};
use crate::config::Config;
use crate::quantity::{self, ResourceList};
use crate::spec::demand::Amounts;

pub(crate) const CGROUP_MOUNT: &str = "/sys/fs/cgroup";

#[derive(Debug)]
pub(crate) struct Machine {
    pub(crate) capacity: Amounts,
    /// The capacity, less what is reserved and what eviction keeps free.
    pub(crate) allocatable: Amounts,
    pub(crate) swap: i64,
    pub(crate) most_pids: i64,
    pub(crate) cgroup_v2: bool,
    pub(crate) accounts_swap: bool,
    pub(crate) has_apparmor: bool,
    /// The CPUs' `thermal_throttle` folders, whose counters are a side channel between containers.
    pub(crate) thermal_paths: Vec<String>,
    /// Without the runtime's version.
    pub(super) info: NodeSystemInfo,
}

impl Machine {
    pub(crate) fn read(config: &Config) -> io::Result<Self> {
        let meminfo = fs::read_to_string("/proc/meminfo")?;
        let bytes = |key| {
            meminfo
                .lines()
                .find_map(|line| {
                    line.strip_prefix(key)?
                        .trim()
                        .strip_suffix(" kB")?
                        .parse()
                        .ok()
                })
                .map_or(0, |kib: i64| kib << 10)
        };
        let cores = fs::read_to_string("/proc/stat")?
            .lines()
            .filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "))
            .count() as i64;
        let by_cores = Some(i64::from(config.pods_per_core) * cores).filter(|pods| *pods > 0);
        let pods = by_cores.unwrap_or(i64::MAX).min(config.max_pods.into());
        let mut capacity: Amounts = [
            ("cpu", cores * 1000),
            ("memory", bytes("MemTotal:")),
            ("pods", pods),
        ]
        .map(|(k, v)| (k.to_owned(), v))
        .into();
        capacity.extend(huge_pages());
        if config.local_storage_capacity_isolation {
            let disk = rustix::fs::statvfs(&config.root_dir)?;
            capacity.insert(
                "ephemeral-storage".to_owned(),
                i64::try_from(disk.f_blocks * disk.f_frsize).unwrap_or(i64::MAX),
            );
        }
        let cgroup_v2 = Path::new(CGROUP_MOUNT).join("cgroup.controllers").exists();
        let own_cgroup = text("/proc/self/cgroup");
        let swap_file = match own_cgroup.strip_prefix("0::") {
            Some(own) if cgroup_v2 => format!("{}{own}/memory.swap.max", CGROUP_MOUNT),
            _ => format!("{}/memory/memory.memsw.limit_in_bytes", CGROUP_MOUNT),
        };
        let pid_limits = ["/proc/sys/kernel/pid_max", "/proc/sys/kernel/threads-max"]
            .into_iter()
            .filter_map(|file| text(file).parse().ok());
        Ok(Self {
            allocatable: allocatable(&capacity, config),
            capacity,
            swap: bytes("SwapTotal:"),
            most_pids: pid_limits.min().unwrap_or(1 << 15),
            cgroup_v2,
            accounts_swap: Path::new(&swap_file).exists(),
            has_apparmor: Path::new("/sys/kernel/security/apparmor").exists()
                && text("/sys/module/apparmor/parameters/enabled") == "Y",
            thermal_paths: thermal_paths(Path::new("/sys/devices/system/cpu")),
            info: system_info(bytes("SwapTotal:")),
        })
    }

    pub(crate) fn memory(&self) -> i64 {
        self.capacity.get("memory").copied().unwrap_or(0)
    }

    /// Each such resource's name, and the size of its pages.
    pub(crate) fn huge_page_sizes(&self) -> impl Iterator<Item = (&str, i64)> {
        self.capacity.keys().filter_map(|name| {
            Some((
                name.as_str(),
                quantity::parse(name.strip_prefix("hugepages-")?).ok()?,
            ))
        })
    }

    pub(crate) fn allocatable_quantities(&self) -> ResourceList {
        quantities(&self.allocatable)
    }
}

pub(crate) fn quantities(amounts: &Amounts) -> ResourceList {
    amounts
        .iter()
        .map(|(name, amount)| (name.clone(), quantity::from_amount(name, *amount)))
        .collect()
}

/// What is set aside for the system and for Kubernetes' own daemons.
pub(crate) fn reserved(config: &Config, resource: &str) -> i64 {
    [&config.system_reserved, &config.kube_reserved]
        .into_iter()
        .filter_map(|list| quantity::amount_in(Some(list), resource))
        .sum()
}

/// An eviction threshold, which is a quantity or a percentage of `capacity`. 100% means off, as 0% does.
pub(crate) fn threshold(text: &str, capacity: i64) -> i64 {
    match text
        .strip_suffix('%')
        .and_then(|percent| percent.parse::<f32>().ok())
    {
        Some(percent) if percent >= 100.0 => 0,
        Some(percent) => (capacity as f64 * f64::from(percent / 100.0)) as i64,
        None => quantity::parse(text).unwrap_or(0),
    }
}

fn allocatable(capacity: &Amounts, config: &Config) -> Amounts {
    let in_huge_pages: i64 = capacity
        .iter()
        .filter(|(name, _)| name.starts_with("hugepages-"))
        .map(|(_, bytes)| bytes)
        .sum();
    let left = |name: &str, capacity: i64| {
        let kept_free = |signal| {
            config
                .eviction_hard
                .get(signal)
                .map_or(0, |text| threshold(text, capacity))
        };
        let unusable = match name {
            "memory" => kept_free("memory.available") + in_huge_pages,
            "ephemeral-storage" => kept_free("nodefs.available"),
            _ => 0,
        };
        (capacity - reserved(config, name) - unusable).max(0)
    };
    capacity
        .iter()
        .map(|(name, capacity)| (name.clone(), left(name, *capacity)))
        .collect()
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

fn huge_pages() -> impl Iterator<Item = (String, i64)> {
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
                << 10;
            let count: i64 = text(pool.path().join("nr_hugepages")).parse().ok()?;
            Some((
                format!("hugepages-{}", quantity::from_amount("memory", size).0),
                size * count,
            ))
        })
}

fn system_info(swap: i64) -> NodeSystemInfo {
    let release = [text("/etc/os-release"), text("/usr/lib/os-release")].join("\n");
    let os_image = release
        .lines()
        .find_map(|line| line.strip_prefix("PRETTY_NAME="))
        .unwrap_or("Unknown");
    let machine_id = text("/etc/machine-id");
    let product = Some(text("/sys/class/dmi/id/product_uuid")).filter(|uuid| !uuid.is_empty());
    NodeSystemInfo {
        architecture: architecture().to_owned(),
        boot_id: text("/proc/sys/kernel/random/boot_id"),
        kernel_version: text("/proc/sys/kernel/osrelease"),
        kubelet_version: component::VERSION.to_owned(),
        system_uuid: product.unwrap_or_else(|| machine_id.clone()),
        machine_id,
        operating_system: "linux".to_owned(),
        os_image: os_image.trim_matches('"').to_owned(),
        swap: (swap > 0).then_some(NodeSwapStatus {
            capacity: Some(swap),
        }),
        container_runtime_version: String::new(),
        kube_proxy_version: String::new(),
    }
}

pub(crate) fn has_selinux() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

/// By Go's name for it.
pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

/// Empty if the machine has no such file.
fn text(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path)
        .unwrap_or_default()
        .trim()
        .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocatable_leaves_out_reservations_thresholds_and_huge_pages() {
        let config = Config::for_test(&[
            "--kube-reserved=cpu=100m,memory=1Gi",
            "--eviction-hard=memory.available<25%",
        ]);
        let capacity = [
            ("cpu", 2000),
            ("memory", 8 << 30),
            ("hugepages-1Gi", 1 << 30),
        ]
        .map(|(k, v)| (k.to_owned(), v))
        .into();
        let left = quantities(&allocatable(&capacity, &config));
        assert_eq!(
            left.values()
                .map(|amount| amount.0.as_str())
                .collect::<Vec<_>>(),
            ["1900m", "1Gi", "4Gi"]
        );
    }

    #[test]
    fn only_thermal_counters_that_exist_are_listed() {
        let cpus = tempfile::tempdir().unwrap();
        for folder in ["cpu0/thermal_throttle", "cpu1", "cpufreq"] {
            fs::create_dir_all(cpus.path().join(folder)).unwrap();
        }
        assert_eq!(
            thermal_paths(cpus.path()),
            [format!("{}/cpu0/thermal_throttle", cpus.path().display())]
        );
    }
}
