//! Checks and prepares the host before the kubelet starts. Everything here blocks.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use component::features::Gate;
use component::mountinfo;
use nix::mount::{MsFlags, mount};

use super::Machine;
use super::kernel_file::read_trimmed;
use crate::config::{Config, CpuSet, MemoryReservationPolicy};
use crate::spec::{CONTAINER_LOG_SYMLINK_DIR, PodDirectory};

/// The sysctls that upstream's `setupKernelTunables` sets.
const KERNEL_TUNABLES: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

pub(crate) fn create_directories(config: &Config) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the kubelet has to run as root"
    );
    let directories = [
        (PodDirectory::pods_dir(&config.root_dir), 0o750),
        // The manifests of CSI drivers mount this as a `hostPath` that must exist.
        (config.root_dir.join("plugins"), 0o750),
        (config.pod_logs_dir.clone(), 0o755),
        (CONTAINER_LOG_SYMLINK_DIR.into(), 0o755),
    ];
    for (directory, mode) in directories {
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
    }
    Ok(())
}

/// Sets the kernel's tunables, the root directory's propagation, and this process's limits.
pub(crate) fn prepare(config: &Config, machine: &Machine) -> Result<()> {
    set_tunables(config, machine)?;
    ensure_shared_mount(&config.root_dir)
        .with_context(|| format!("cannot make {} a shared mount", config.root_dir.display()))?;
    // A node that runs in a container may lack the privileges for these two, and works without them.
    if let Err(error) = fs::write("/proc/self/oom_score_adj", config.oom_score_adj.to_string()) {
        tracing::warn!(%error, "cannot apply oomScoreAdj");
    }
    if let Err(error) = component::systemd::limit_open_files(config.max_open_files) {
        tracing::warn!(limit = error.limit, %error, "cannot apply maxOpenFiles in full");
    }
    let asks_for_memory_qos = config.memory_throttling_factor.is_some()
        || config.memory_reservation_policy != Some(MemoryReservationPolicy::None);
    if config.features.enabled(Gate::MemoryQoS) && asks_for_memory_qos && !machine.cgroup_v2 {
        tracing::warn!("MemoryQoS has no effect, since this machine has cgroup v1");
    }
    Ok(())
}

/// The tunables belong to the whole kernel, so a user namespace normally cannot set them.
fn set_tunables(config: &Config, machine: &Machine) -> Result<()> {
    for TunableMismatch { path, wanted, .. } in mismatched_tunables() {
        let Err(error) = fs::write(&path, wanted) else {
            continue;
        };
        let failure = format!("cannot set {path} to {wanted}");
        if !machine.is_in_user_namespace {
            return Err(error).context(failure);
        }
        if !config.features.enabled(Gate::KubeletInUserNamespace) {
            let advice = "in a user namespace, turn on the feature gate KubeletInUserNamespace";
            return Err(error).context(format!("{failure} ({advice})"));
        }
        tracing::info!(%error, "{failure}, as is usual in a user namespace");
    }
    Ok(())
}

/// A message for each setting that forbids running on this machine.
pub(crate) fn config_conflicts(config: &Config, machine: &Machine) -> Vec<String> {
    let rules = [
        (
            machine.swap_capacity > 0 && config.fail_swap_on,
            "failSwapOn: swap is on; turn it off, or set failSwapOn to false",
        ),
        (
            !machine.cgroup_v2 && config.fail_cgroup_v1,
            "failCgroupV1: this machine has cgroup v1",
        ),
        (
            config
                .reserved_system_cpus
                .as_ref()
                .is_some_and(|cpus| !are_online(cpus)),
            "reservedSystemCPUs: not all of them are online",
        ),
    ];
    let protected = mismatched_tunables().filter(|_| config.protect_kernel_defaults);
    let protected = protected.map(|mismatch| {
        let TunableMismatch {
            path,
            actual,
            wanted,
        } = mismatch;
        format!("protectKernelDefaults: {path} is {actual}, and must be {wanted}")
    });
    rules
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, rule)| rule.to_owned())
        .chain(protected)
        .collect()
}

fn are_online(cpus: &CpuSet) -> bool {
    let online = CpuSet::try_from(read_trimmed("/sys/devices/system/cpu/online"));
    online.is_ok_and(|online| cpus.0.is_subset(&online.0))
}

/// A kernel tunable that does not have the value that the kubelet needs.
struct TunableMismatch {
    path: String,
    actual: String,
    wanted: &'static str,
}

fn mismatched_tunables() -> impl Iterator<Item = TunableMismatch> {
    KERNEL_TUNABLES.into_iter().filter_map(|(name, wanted)| {
        let path = format!("/proc/sys/{name}");
        let actual = fs::read_to_string(&path).ok()?.trim().to_owned();
        (actual != wanted).then_some(TunableMismatch {
            path,
            actual,
            wanted,
        })
    })
}

/// Makes `directory` a shared mount unless it is on one, so that a CSI driver's mounts below it propagate to the host
/// and from there to other containers.
fn ensure_shared_mount(directory: &Path) -> Result<()> {
    let directory = directory.canonicalize()?;
    let mounts = mountinfo::read()?;
    if mountinfo::containing(&mounts, &directory).is_some_and(|mount| !mount.is_shared) {
        mount(
            Some(&directory),
            &directory,
            None::<&str>,
            MsFlags::MS_BIND | MsFlags::MS_REC,
            None::<&str>,
        )?;
        mount(
            None::<&str>,
            &directory,
            None::<&str>,
            MsFlags::MS_SHARED | MsFlags::MS_REC,
            None::<&str>,
        )?;
    }
    Ok(())
}
