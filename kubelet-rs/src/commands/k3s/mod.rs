//! A k3s agent or server. Its embedded kubelet cannot be turned off, and k3s must go on supplying containerd,
//! certificates and its tunnel. So that kubelet is given a `--lock-file` that we hold, and ours runs with its flags.
//! Everything here blocks.

mod launch;
mod logged_flags;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use component::document;

pub(super) use self::launch::{EXIT_NOT_LOCKED, LAUNCH_COMMAND, launch};
pub(super) use self::logged_flags::last_kubelet_flags;
use super::installed_release::InstalledRelease;
use super::running_kubelet::program_name;
use super::unit::Unit;

pub(super) const LOCK_FILE: &str = "/run/kubelet-rs.lock";
const LOCK_FLAG: &str = "--lock-file=";
const DEFAULT_CONFIG_FILE: &str = "/etc/rancher/k3s/config.yaml";

pub(super) struct K3s {
    pub(super) unit: Unit,
}

impl K3s {
    /// Finds the unit by what it runs, since `INSTALL_K3S_NAME` gives it any name.
    pub(super) fn find(units: &[Unit]) -> Result<Option<Self>> {
        let installed: Vec<_> = units.iter().filter(|unit| runs_k3s(unit)).collect();
        let started: Vec<_> = installed.iter().filter(|unit| unit.is_started()).collect();
        match (&started[..], installed.first()) {
            ([], None) => Ok(None),
            ([unit], _) => Ok(Some(Self {
                unit: Unit::clone(unit),
            })),
            ([], Some(unit)) => bail!("{} is not running: start it first", unit.name()),
            ([one, other, ..], _) => bail!("both {} and {} run k3s", one.name(), other.name()),
        }
    }

    /// The directory of k3s's drop-ins, which need not exist.
    pub(super) fn drop_in_directory(&self) -> Result<PathBuf> {
        let file = self.config_file();
        ensure!(
            !file.starts_with("http://") && !file.starts_with("https://"),
            "k3s reads its configuration from a URL, to which no drop-in can be added"
        );
        Ok(Path::new("/").join(format!("{file}.d")))
    }

    /// As k3s's `findConfigFileFlag`.
    fn config_file(&self) -> String {
        let from_variable = self.unit.environment().remove("K3S_CONFIG_FILE");
        from_variable
            .filter(|file| !file.is_empty())
            .or_else(|| self.flag_values(["--config", "-c"]).into_iter().next())
            .unwrap_or(DEFAULT_CONFIG_FILE.to_owned())
    }

    /// The file of `--log`, which takes the journal's place.
    fn log_file(&self) -> Option<PathBuf> {
        let from_files = || {
            let entries = fs::read_dir(self.drop_in_directory().ok()?);
            let entries = entries.into_iter().flatten().flatten();
            let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
            files.retain(|file| {
                file.extension()
                    .is_some_and(|end| end == "yaml" || end == "yml")
            });
            files.sort();
            files.insert(0, Path::new("/").join(self.config_file()));
            let mut documents = files.iter().rev().flat_map(|file| document::read(file));
            documents.find_map(|document| Some(document["log"].as_str()?.to_owned()))
        };
        let file = self
            .flag_values(["--log", "-l"])
            .pop()
            .or_else(from_files)?;
        Some(Path::new("/").join(file))
    }

    fn flag_values(&self, spellings: [&str; 2]) -> Vec<String> {
        let mut words = self.unit.command_line().into_iter();
        let mut values = Vec::new();
        while let Some(word) = words.next() {
            match word.split_once('=') {
                Some((name, value)) if spellings.contains(&name) => values.push(value.to_owned()),
                None if spellings.contains(&word.as_str()) => values.extend(words.next()),
                _ => {}
            }
        }
        values
    }

    pub(super) fn installed_release(&self) -> Option<InstalledRelease> {
        InstalledRelease::of_k3s(self.unit.command_line().first()?)
    }

    /// The flags for our kubelet in this run of k3s. `None` until k3s has logged its own kubelet's.
    pub(super) fn kubelet_flags(&self) -> Result<Option<Vec<String>>> {
        Ok(logged_flags::read(self)?.map(without_our_lock))
    }

    /// Whether the embedded kubelet of this run waits for our lock. `None` until k3s has logged its flags.
    pub(super) fn waits_for_our_lock(&self) -> Result<Option<bool>> {
        Ok(logged_flags::read(self)?.map(|flags| has_our_lock(&flags)))
    }

    /// Why our drop-in has had no effect, as far as can be told.
    pub(super) fn missing_lock_message(&self) -> String {
        format!(
            "{} has started its own kubelet without {LOCK_FLAG}{LOCK_FILE}. A later drop-in may have `kubelet-arg` \
             for `kubelet-arg+`, or k3s may have been installed again or given another configuration file",
            self.unit.name()
        )
    }
}

fn runs_k3s(unit: &Unit) -> bool {
    let words = unit.command_line();
    let is_k3s = words
        .first()
        .is_some_and(|program| program_name(program) == "k3s");
    is_k3s && words.iter().any(|word| word == "agent" || word == "server")
}

/// The last `--lock-file` counts.
fn has_our_lock(flags: &[String]) -> bool {
    let mut lock_files = flags.iter().filter_map(|flag| flag.strip_prefix(LOCK_FLAG));
    lock_files.next_back() == Some(LOCK_FILE)
}

fn without_our_lock(mut flags: Vec<String>) -> Vec<String> {
    flags.retain(|flag| flag.strip_prefix(LOCK_FLAG) != Some(LOCK_FILE));
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(name: &str, state: &str, command: &str, environment: &str) -> Unit {
        Unit::parse(&format!(
            "Id={name}\nActiveState={state}\nEnvironment={environment}\n\
             ExecStart={{ path=x ; argv[]={command} ; ignore_errors=no }}"
        ))
    }

    #[test]
    fn the_one_running_unit_is_found_by_its_command() {
        let found = |units: &[Unit]| match K3s::find(units) {
            Ok(k3s) => k3s
                .map(|k3s| k3s.unit.name().to_owned())
                .unwrap_or_default(),
            Err(error) => error.to_string(),
        };
        let backup = unit("k3s-backup", "active", "/bin/k3s etcd-snapshot save", "");
        let old = unit("k3s", "inactive", "/bin/k3s server", "");
        let edge = unit("edge", "activating", "/opt/bin/k3s --debug agent", "");
        assert_eq!(found(std::slice::from_ref(&backup)), "");
        assert_eq!(found(&[backup, old.clone(), edge.clone()]), "edge");
        assert_eq!(found(&[old]), "k3s is not running: start it first");
        assert_eq!(found(&[edge.clone(), edge]), "both edge and edge run k3s");
    }

    #[test]
    fn drop_ins_are_beside_the_configuration_file() {
        let directory = |command, environment| {
            let unit = unit("k3s", "active", command, environment);
            K3s { unit }.drop_in_directory().ok()
        };
        let cases = [
            ("k3s agent", "", "/etc/rancher/k3s/config.yaml.d"),
            ("k3s agent -c /a --config=/b", "", "/a.d"),
            ("k3s agent --config=b", "K3S_CONFIG_FILE=", "/b.d"),
            ("k3s agent --config /b", "K3S_CONFIG_FILE=/c", "/c.d"),
        ];
        for (command, environment, expected) in cases {
            assert_eq!(directory(command, environment), Some(expected.into()));
        }
        assert_eq!(directory("k3s agent -c https://example.com/a", ""), None);
    }
}
