//! What a kubelet checks and changes on its machine before it runs anything.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MsFlags, mount};

use super::Machine;
use crate::config::Config;
use crate::spec::{CONTAINER_LOG_LINKS, PodFolder};

const TUNABLES: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Blocks while another kubelet holds the lock, which is ours for as long as the file is open.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let open = || {
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .and_then(|file| file.lock().map(|()| file))
    };
    open().with_context(|| format!("--lock-file: cannot lock {}", path.display()))
}

pub(crate) fn prepare(config: &Config) -> Result<Machine> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the kubelet has to run as root"
    );
    let folders = [
        (PodFolder::parent(&config.root_dir), 0o750),
        // Drivers' manifests name it as a host path that must exist.
        (config.root_dir.join("plugins"), 0o750),
        (config.pod_logs_dir.clone(), 0o755),
        (CONTAINER_LOG_LINKS.into(), 0o755),
    ];
    for (folder, mode) in folders {
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let machine = Machine::read(config).context("cannot read what this machine has")?;
    if let Some(objection) = objections(config, &machine).into_iter().next() {
        bail!(objection);
    }
    for (path, _, wanted) in untuned() {
        fs::write(&path, wanted).with_context(|| format!("cannot set {path} to {wanted}"))?;
    }
    share_mounts(&config.root_dir)
        .with_context(|| format!("cannot make {} a shared mount", config.root_dir.display()))?;
    // A node in a container may not be allowed either of these, and works without them.
    if let Err(error) = fs::write("/proc/self/oom_score_adj", config.oom_score_adj.to_string()) {
        tracing::warn!(%error, "cannot apply oomScoreAdj");
    }
    if let Err((limit, error)) = component::service::limit_open_files(config.max_open_files) {
        tracing::warn!(limit, %error, "cannot apply maxOpenFiles in full");
    }
    Ok(machine)
}

/// Each way in which the configuration forbids running on this machine.
pub(crate) fn objections(config: &Config, machine: &Machine) -> Vec<String> {
    let rules = [
        (
            machine.swap > 0 && config.fail_swap_on,
            "failSwapOn: swap is on; turn it off, or set failSwapOn to false",
        ),
        (
            !machine.cgroup_v2 && config.fail_cgroup_v1,
            "failCgroupV1: this machine has cgroup v1",
        ),
    ];
    let protected = untuned().filter(|_| config.protect_kernel_defaults);
    let protected = protected.map(|(path, actual, wanted)| {
        format!("protectKernelDefaults: {path} is {actual}, and must be {wanted}")
    });
    rules
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, rule)| rule.to_owned())
        .chain(protected)
        .collect()
}

/// The path, value and wanted value of each tunable that differs.
fn untuned() -> impl Iterator<Item = (String, String, &'static str)> {
    TUNABLES.into_iter().filter_map(|(name, wanted)| {
        let path = format!("/proc/sys/{name}");
        let actual = fs::read_to_string(&path).ok()?.trim().to_owned();
        (actual != wanted).then_some((path, actual, wanted))
    })
}

/// Mounts that a CSI driver's container makes below the folder must reach the host, and from there other containers.
fn share_mounts(folder: &Path) -> Result<()> {
    let folder = folder.canonicalize()?;
    let table = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
    let mounts = table.lines().filter_map(|line| {
        Some((
            line.split(' ').nth(4)?,
            line.split(" - ").next()?.contains(" shared:"),
        ))
    });
    let holder = mounts
        .filter(|(point, _)| folder.starts_with(point.replace("\\040", " ")))
        .max_by_key(|(point, _)| point.len());
    if holder.is_some_and(|(_, is_shared)| !is_shared) {
        mount(
            Some(&folder),
            &folder,
            None::<&str>,
            MsFlags::MS_BIND | MsFlags::MS_REC,
            None::<&str>,
        )?;
        mount(
            None::<&str>,
            &folder,
            None::<&str>,
            MsFlags::MS_SHARED | MsFlags::MS_REC,
            None::<&str>,
        )?;
    }
    Ok(())
}
