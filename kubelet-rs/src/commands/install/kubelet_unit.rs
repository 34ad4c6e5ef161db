//! The plans for a node whose kubelet is `kubelet.service`. A drop-in has the unit run our program with its arguments.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::files::{self, MARK, PROGRAM, unit_path};
use super::step::Step;
use crate::commands::installed_release::InstalledRelease;
use crate::commands::layout::{DROP_IN, KUBELET_SERVICE, KUBELET_UNIT, own_command};
use crate::commands::unit::{Unit, systemctl};
use crate::commands::unit_file::KubeletCommand;

pub(in crate::commands) const REFRESH_COMMAND: &str = "refresh-drop-in";
/// Where kubeadm looks for a kubelet.
const USUAL_PROGRAM: &str = "/usr/bin/kubelet";
/// The settings of our unit under which upstream's program cannot run, since it does not report that it is ready.
const NOTIFY_KEYS: [&str; 2] = ["Type", "WatchdogSec"];

pub(super) fn is_installed() -> bool {
    unit_path(DROP_IN).exists()
}

pub(super) fn install(unit: &Unit) -> Result<Vec<Step>> {
    let command = own_command(unit)?;
    ensure!(
        !is_script(Path::new(&command.program)),
        "{KUBELET_UNIT} runs the script {}, and the flags that it adds would be lost",
        command.program
    );
    let mut steps = Vec::from_iter(unit.is_active().then(|| Step::stop(KUBELET_UNIT)));
    steps.push(Step::CopyProgram);
    if command.program == USUAL_PROGRAM && !Path::new(USUAL_PROGRAM).exists() {
        steps.push(Step::LinkToProgram(USUAL_PROGRAM.into()));
    }
    steps.push(Step::Write(unit_path(DROP_IN), drop_in(&command)));
    if !unit.exists() {
        steps.push(Step::Write(unit_path(KUBELET_UNIT), KUBELET_SERVICE.into()));
        steps.push(Step::Enable(KUBELET_UNIT.into()));
    }
    if unit.is_active() {
        steps.push(Step::start(KUBELET_UNIT));
        steps.push(Step::AwaitReady(KUBELET_UNIT.into()));
    } else {
        steps.push(Step::Reload);
    }
    Ok(steps)
}

pub(super) fn uninstall() -> Result<Vec<Step>> {
    let unit = Unit::show(KUBELET_UNIT)?;
    let program = own_command(&unit)
        .ok()
        .map(|command| PathBuf::from(command.program));
    let is_link_to_ours =
        fs::read_link(USUAL_PROGRAM).is_ok_and(|target| target == Path::new(PROGRAM));
    let has_other_kubelet = program.is_none_or(|program| {
        let is_ours = is_link_to_ours && program == Path::new(USUAL_PROGRAM);
        program.is_relative() || (program.exists() && !is_ours)
    });
    ensure!(
        has_other_kubelet || !unit.is_active(),
        "this node has no other kubelet to go back to: install one over {USUAL_PROGRAM}, or run `kubeadm reset`"
    );
    let mut steps = Vec::from_iter(unit.is_started().then(|| Step::stop(KUBELET_UNIT)));
    let unit_file = unit_path(KUBELET_UNIT);
    let unit_text = fs::read_to_string(&unit_file).unwrap_or_default();
    match unit_text.strip_prefix(MARK) {
        Some(text) if has_other_kubelet => steps.push(Step::Write(unit_file, without_notify(text))),
        Some(_) => steps.extend([Step::Disable(KUBELET_UNIT.into()), Step::Remove(unit_file)]),
        None => {}
    }
    steps.extend(is_link_to_ours.then(|| Step::Remove(USUAL_PROGRAM.into())));
    steps.push(Step::Remove(unit_path(DROP_IN)));
    steps.push(if unit.is_started() && has_other_kubelet {
        Step::start(KUBELET_UNIT)
    } else {
        Step::Reload
    });
    Ok(steps)
}

/// Runs before each start. Our drop-in hides the unit's `ExecStart`, so a later edit of that must be copied into it,
/// and so must an upgrade of the kubelet's package. systemd then starts the command that it has just read.
pub(in crate::commands) fn refresh_drop_in() -> Result<()> {
    let text = drop_in(&own_command(&Unit::show(KUBELET_UNIT)?)?);
    let path = unit_path(DROP_IN);
    if fs::read_to_string(&path).is_ok_and(|written| written != files::marked(&text)) {
        files::write(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

fn drop_in(command: &KubeletCommand) -> String {
    let program = match InstalledRelease::of_kubelet(&command.program) {
        Some(installed) => format!("{PROGRAM} {}", installed.flag()),
        None => PROGRAM.to_owned(),
    };
    format!(
        "# It is written again at each start. Change the kubelet's flags in another drop-in.\n\
         [Service]\nExecStartPre={PROGRAM} {REFRESH_COMMAND}\nExecStart=\nExecStart={}\n{}",
        command.with_program(&program),
        files::service_settings(&["Type", "TimeoutStartSec", "WatchdogSec", "RestartSec"])
    )
}

fn without_notify(unit: &str) -> String {
    let is_kept = |line: &&str| {
        !line
            .split_once('=')
            .is_some_and(|(key, _)| NOTIFY_KEYS.contains(&key))
    };
    unit.trim_start()
        .split_inclusive('\n')
        .filter(is_kept)
        .collect()
}

fn is_script(program: &Path) -> bool {
    let mut start = [0; 2];
    let read = File::open(program).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"#!"
}
