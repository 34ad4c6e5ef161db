//! One change to the node. Applying a step gives the step that undoes it.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;

use super::files::{self, Backup, PROGRAM};
use super::{label, ready};
use crate::commands::unit::systemctl;
use crate::config::Config;
use crate::node::VERSION_LABEL;

pub(super) enum Step {
    CopyProgram,
    LinkToProgram(PathBuf),
    Write(PathBuf, String),
    Remove(PathBuf),
    Restore(Backup),
    /// Removes the offline store, which holds Secrets. It cannot be undone, and is filled again if need be.
    Wipe(PathBuf),
    /// Has systemd read its files again. `Start` and `Enable` do so too.
    Reload,
    Start(String),
    Stop(String),
    Enable(String),
    Disable(String),
    Label {
        config: Rc<Config>,
        version: Option<String>,
    },
    /// Waits until this k3s unit has started its own kubelet with our lock.
    AwaitLock(String),
    /// Waits until the daemon of this unit has posted Ready.
    AwaitReady(String),
}

impl Step {
    pub(super) fn start(unit: &str) -> Self {
        Self::Start(unit.to_owned())
    }

    pub(super) fn stop(unit: &str) -> Self {
        Self::Stop(unit.to_owned())
    }

    /// Pushes its inverse before it acts, since a step that fails may have had a part of its effect.
    pub(super) async fn apply(&self, undo: &mut Vec<Self>) -> Result<()> {
        match self {
            Self::CopyProgram => change_file(Path::new(PROGRAM), undo, files::copy_own_program)?,
            Self::LinkToProgram(path) => change_file(path, undo, |path| {
                files::remove_if_present(path)?;
                std::os::unix::fs::symlink(PROGRAM, path)
            })?,
            Self::Write(path, text) => change_file(path, undo, |path| files::write(path, text))?,
            Self::Remove(path) => change_file(path, undo, files::remove_if_present)?,
            Self::Restore(backup) => backup.restore()?,
            Self::Wipe(directory) => component::offline::wipe(directory)?,
            Self::Reload => drop(systemctl(&["daemon-reload"])?),
            Self::Start(unit) => {
                undo.push(Self::stop(unit));
                systemctl(&["daemon-reload"])?;
                // An earlier failure must not look like one of this start. It fails for a unit that is not loaded.
                systemctl(&["reset-failed", "--", unit]).ok();
                systemctl(&["start", "--no-block", "--", unit])?;
            }
            Self::Stop(unit) => {
                undo.push(Self::start(unit));
                systemctl(&["stop", "--", unit])?;
            }
            Self::Enable(unit) => {
                undo.push(Self::Disable(unit.clone()));
                systemctl(&["enable", "--quiet", "--", unit])?;
            }
            Self::Disable(unit) => {
                undo.push(Self::Enable(unit.clone()));
                systemctl(&["disable", "--quiet", "--", unit])?;
            }
            Self::Label { config, version } => {
                let previous = label::replace(config, version.as_deref()).await;
                undo.extend(previous.map(|version| Self::Label {
                    config: config.clone(),
                    version,
                }));
            }
            Self::AwaitLock(unit) => ready::await_lock(unit).await?,
            Self::AwaitReady(unit) => ready::await_ready(unit).await?,
        }
        Ok(())
    }
}

fn change_file(
    path: &Path,
    undo: &mut Vec<Step>,
    change: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    undo.push(Step::Restore(Backup::take(path)?));
    change(path)
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CopyProgram => write!(f, "copy this program to {PROGRAM}"),
            Self::LinkToProgram(path) => write!(f, "link {} to {PROGRAM}", path.display()),
            Self::Write(path, _) => write!(f, "write {}", path.display()),
            Self::Remove(path) => write!(f, "remove {}", path.display()),
            Self::Restore(backup) => write!(f, "restore {}", backup.path.display()),
            Self::Wipe(directory) => write!(f, "remove {}", directory.display()),
            Self::Reload => write!(f, "reload systemd"),
            Self::Start(unit) => write!(f, "start {unit}"),
            Self::Stop(unit) => write!(f, "stop {unit}"),
            Self::Enable(unit) => write!(f, "enable {unit}"),
            Self::Disable(unit) => write!(f, "disable {unit}"),
            Self::Label { config, version } => match version {
                Some(version) => write!(f, "label {} {VERSION_LABEL}={version}", config.node_name),
                None => write!(
                    f,
                    "remove the label {VERSION_LABEL} of {}",
                    config.node_name
                ),
            },
            Self::AwaitLock(unit) => write!(f, "confirm that the kubelet in {unit} waits"),
            Self::AwaitReady(unit) => write!(f, "get the node Ready on {unit}"),
        }
    }
}
