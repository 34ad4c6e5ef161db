//! Finds out how this node starts its kubelet. Everything here blocks.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::installed_release::{InstalledRelease, with_flag};
use super::k3s::K3s;
use super::running_kubelet::{self, is_kubelet, program_name};
use super::unit::Unit;
use super::unit_file::{KubeletCommand, service_values};

pub(super) const KUBELET_UNIT: &str = "kubelet.service";
pub(super) const DROP_IN: &str = "kubelet.service.d/zz-kubelet-rs.conf";
/// The unit for a machine that has none. The installed units take their settings from it.
pub(super) const KUBELET_SERVICE: &str = include_str!("../../../systemd/kubelet.service");
/// How the units and programs begin that start a kubelet in ways that we cannot take over.
const OTHER_DISTRIBUTIONS: [&str; 4] = ["rke2", "k0s", "snap.microk8s", "kubelite"];

pub(super) enum Layout {
    /// `kubelet.service` runs it, as with kubeadm and kind. The unit may not exist yet.
    KubeletUnit(Unit),
    K3s(K3s),
}

impl Layout {
    pub(super) fn detect() -> Result<Self> {
        ensure!(
            Path::new("/run/systemd/system").is_dir(),
            "this machine does not run systemd"
        );
        let kubelet = Unit::show(KUBELET_UNIT)?;
        if kubelet.is_active() {
            return Ok(Self::KubeletUnit(kubelet));
        }
        let units = Unit::all(&[&["k3s"], &OTHER_DISTRIBUTIONS[..]].concat())?;
        if let Some(k3s) = K3s::find(&units)? {
            return Ok(Self::K3s(k3s));
        }
        if let Some(other) = other_starter(&units, &kubelet) {
            bail!(
                "{other} runs this node's kubelet. Only {KUBELET_UNIT} and k3s's units can be switched"
            );
        }
        Ok(Self::KubeletUnit(kubelet))
    }

    pub(super) fn installed_release(&self) -> Option<InstalledRelease> {
        match self {
            Self::K3s(k3s) => k3s.installed_release(),
            Self::KubeletUnit(unit) => {
                InstalledRelease::of_kubelet(&own_command(unit).ok()?.program)
            }
        }
    }

    /// The flags that our daemon would be started with.
    pub(super) fn kubelet_flags(&self) -> Result<Vec<String>> {
        Ok(with_flag(
            self.installed_release().as_ref(),
            self.given_flags()?,
        ))
    }

    /// The flags of the kubelet that runs, or else of the one that the unit would start.
    fn given_flags(&self) -> Result<Vec<String>> {
        match self {
            // If the log has lost the line, a daemon of ours that runs still has them.
            Self::K3s(k3s) => k3s.kubelet_flags()?.or_else(running_kubelet::flags_from_proc).with_context(|| {
                let unit = k3s.unit.name();
                format!("the log of {unit} has no line 'Running kubelet' from this run: restart it, and try again")
            }),
            Self::KubeletUnit(unit) => running_kubelet::flags_from_proc()
                .or_else(|| {
                    let words = unit.command_line();
                    let program = words.iter().position(|word| is_kubelet(word))?;
                    Some(words[program + 1..].to_vec())
                })
                .context("no kubelet is running here: give its flags after --"),
        }
    }
}

/// What the unit would run without our drop-in.
pub(super) fn own_command(unit: &Unit) -> Result<KubeletCommand> {
    let mut texts = vec![KUBELET_SERVICE.to_owned()];
    for file in unit
        .files()
        .filter(|file| !file.ends_with(DROP_IN) && file.exists())
    {
        let text = fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        texts.push(String::from_utf8_lossy(&text).into_owned());
    }
    let commands = texts
        .iter()
        .flat_map(|text| service_values(text, "ExecStart"));
    let command = commands.last().unwrap_or_default();
    KubeletCommand::parse(&command).with_context(|| {
        format!("{KUBELET_UNIT} runs `{command}`, which names no program `kubelet`")
    })
}

/// Names what starts a kubelet here, other than `kubelet.service` or a unit of k3s.
fn other_starter(units: &[Unit], kubelet: &Unit) -> Option<String> {
    let is_other = |name: &str| {
        OTHER_DISTRIBUTIONS
            .iter()
            .any(|start| name.starts_with(start))
    };
    if let Some(unit) = units.iter().find(|unit| is_other(unit.name())) {
        return Some(unit.name().to_owned());
    }
    // k3s rewrites its command line, so its program's name may have a word after it.
    let mut programs = running_kubelet::command_lines().map(|(program, _)| program);
    let program = programs.find(|program| {
        let name = program_name(program);
        is_other(name) || matches!(name.split([' ', '-']).next(), Some("k3s"))
    });
    let is_stray = !kubelet.is_started() && running_kubelet::flags_from_proc().is_some();
    program.or_else(|| is_stray.then(|| "something that is not its unit".to_owned()))
}
