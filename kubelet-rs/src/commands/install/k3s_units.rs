//! The plans for a k3s agent or server, and the files that they write.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::files::{PROGRAM, UNIT_DIRECTORY, is_ours, service_settings, unit_path};
use super::step::Step;
use crate::commands::k3s::{EXIT_NOT_LOCKED, K3s, LAUNCH_COMMAND, LOCK_FILE};
use crate::commands::unit::Unit;
use crate::commands::unit_file::service_values;

const DAEMON_UNIT: &str = "kubelet-rs.service";
const LOCK_UNIT: &str = "kubelet-rs-lock.service";
const UNIT_DROP_IN: &str = "kubelet-rs.conf";
/// It sorts last, since a later `kubelet-arg` would replace what it adds.
const CONFIG_DROP_IN: &str = "zz-kubelet-rs.yaml";
/// The key under which our unit records that file's path, which cannot be worked out once k3s is uninstalled.
const CONFIG_DROP_IN_KEY: &str = "X-K3sDropIn";
/// Where that file is if our unit does not say, as in version 0.1.0.
const UNRECORDED_CONFIG_DROP_IN: &str = "/etc/rancher/k3s/config.yaml.d/kubelet-rs.yaml";

pub(super) fn is_installed() -> bool {
    !installed_files().is_empty()
}

pub(super) fn install(k3s: &K3s) -> Result<Vec<Step>> {
    let k3s_unit = k3s.unit.name();
    let config_drop_in = k3s.drop_in_directory()?.join(CONFIG_DROP_IN);
    let files = [
        (unit_path(LOCK_UNIT), lock_unit()),
        (
            unit_path(DAEMON_UNIT),
            daemon_unit(k3s_unit, &config_drop_in),
        ),
        (
            unit_path(&format!("{k3s_unit}.d/{UNIT_DROP_IN}")),
            k3s_drop_in(),
        ),
        (
            config_drop_in,
            format!("kubelet-arg+: [lock-file={LOCK_FILE}]\n"),
        ),
    ];
    let mut outdated = installed_files();
    outdated.retain(|old| files.iter().all(|(new, _)| new != old));
    // An upgrade leaves k3s running.
    let is_locked = k3s.waits_for_our_lock()? == Some(true) && Unit::show(LOCK_UNIT)?.is_active();

    let mut steps = stop_if_started(DAEMON_UNIT)?;
    steps.extend((!is_locked).then(|| Step::stop(k3s_unit)));
    steps.push(Step::CopyProgram);
    steps.extend(outdated.into_iter().map(Step::Remove));
    steps.extend(files.map(|(path, text)| Step::Write(path, text)));
    if is_locked {
        steps.push(Step::start(DAEMON_UNIT));
    } else {
        steps.extend([Step::start(k3s_unit), Step::AwaitLock(k3s_unit.into())]);
    }
    steps.push(Step::AwaitReady(DAEMON_UNIT.into()));
    Ok(steps)
}

/// Also for a node on which k3s is stopped, or has been uninstalled.
pub(super) fn uninstall() -> Result<Vec<Step>> {
    let mut running = Vec::new();
    for (unit, _) in unit_drop_ins() {
        running.extend(Unit::show(&unit)?.is_started().then_some(unit));
    }
    // The lock goes last, so that the two kubelets never run together.
    let mut steps = stop_if_started(DAEMON_UNIT)?;
    steps.extend(running.iter().map(|unit| Step::stop(unit)));
    steps.extend(stop_if_started(LOCK_UNIT)?);
    steps.extend(installed_files().into_iter().map(Step::Remove));
    steps.push(Step::Reload);
    steps.extend(running.into_iter().map(Step::Start));
    Ok(steps)
}

fn stop_if_started(unit: &str) -> Result<Vec<Step>> {
    let is_started = Unit::show(unit)?.is_started();
    Ok(Vec::from_iter(is_started.then(|| Step::stop(unit))))
}

fn installed_files() -> Vec<PathBuf> {
    let daemon_unit = fs::read_to_string(unit_path(DAEMON_UNIT)).unwrap_or_default();
    let config_drop_in = service_values(&daemon_unit, CONFIG_DROP_IN_KEY).pop();
    let config_drop_in = config_drop_in.unwrap_or(UNRECORDED_CONFIG_DROP_IN.to_owned());
    let mut files = vec![
        config_drop_in.into(),
        unit_path(DAEMON_UNIT),
        unit_path(LOCK_UNIT),
    ];
    files.extend(unit_drop_ins().map(|(_, path)| path));
    files.retain(|file| is_ours(file));
    files
}

/// The units that have our drop-in, each with its path.
fn unit_drop_ins() -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(UNIT_DIRECTORY).into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        let unit = entry.file_name().to_str()?.strip_suffix(".d")?.to_owned();
        let path = entry.path().join(UNIT_DROP_IN);
        is_ours(&path).then_some((unit, path))
    })
}

/// It outlives our daemon's restarts, during which the embedded kubelet must not start.
fn lock_unit() -> String {
    format!(
        "[Unit]
Description=Keeps k3s's embedded kubelet waiting
StopWhenUnneeded=yes
[Service]
Type=notify
NotifyAccess=all
TimeoutStartSec=infinity
ExecStart=flock {LOCK_FILE} sh -c 'systemd-notify --ready; exec sleep infinity'
"
    )
}

/// Dependencies cannot say this. k3s is not active until a kubelet has registered the node, so neither can come after
/// the other, and an unordered restart could start our daemon with the flags of the run that is ending.
fn k3s_drop_in() -> String {
    format!(
        "[Unit]
Requires={LOCK_UNIT}
After={LOCK_UNIT}
[Service]
ExecStartPre=-systemctl --no-block restart {DAEMON_UNIT}
ExecStopPost=-systemctl stop {DAEMON_UNIT}
# k3s got this from its embedded kubelet.
OOMScoreAdjust=-999
"
    )
}

fn daemon_unit(k3s_unit: &str, config_drop_in: &Path) -> String {
    let settings = [
        "Type",
        "TimeoutStartSec",
        "WatchdogSec",
        "Restart",
        "RestartSec",
    ];
    format!(
        "[Unit]
Description=kubelet-rs, in place of k3s's embedded kubelet
BindsTo={LOCK_UNIT}
After={LOCK_UNIT}
StartLimitIntervalSec=0
[Service]
ExecStart={PROGRAM} {LAUNCH_COMMAND} {k3s_unit}
RestartPreventExitStatus={EXIT_NOT_LOCKED}
{CONFIG_DROP_IN_KEY}={}
{}",
        config_drop_in.display(),
        service_settings(&settings)
    )
}
