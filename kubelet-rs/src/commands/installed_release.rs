//! Finds the release of Kubernetes that is installed on this node, for `--emulated-version`. Everything here blocks.

use std::fmt;
use std::process::{Command, Stdio};

use component::features::{Release, VERSION_SUFFIX, minor_version};

const FLAG: &str = "--emulated-version=";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct InstalledRelease {
    /// The program that has said so.
    program: String,
    pub(super) minor: u32,
}

impl InstalledRelease {
    /// That of the kubelet that we replace, or else of kubeadm. An upgrade of either package moves it.
    pub(super) fn of_kubelet(program: &str) -> Option<Self> {
        Self::ask(program, &["--version"])
            .or_else(|| Self::ask("kubeadm", &["version", "--output=short"]))
    }

    pub(super) fn of_k3s(program: &str) -> Option<Self> {
        Self::ask(program, &["--version"])
    }

    fn ask(program: &str, arguments: &[&str]) -> Option<Self> {
        let mut command = Command::new(program);
        let output = command.args(arguments).stdin(Stdio::null()).output().ok()?;
        Some(Self {
            program: program.to_owned(),
            minor: minor_in(&String::from_utf8_lossy(&output.stdout))?,
        })
    }

    /// The nearest that this build knows. A node whose packages have moved on must still start.
    pub(super) fn nearest(&self) -> Release {
        let clamped = self
            .minor
            .clamp(Release::OLDEST.minor(), Release::NEWEST.minor());
        Release::from_minor(clamped).unwrap_or_default()
    }

    pub(super) fn flag(&self) -> String {
        format!("{FLAG}{}", self.nearest())
    }
}

impl fmt::Display for InstalledRelease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is Kubernetes 1.{}", self.program, self.minor)
    }
}

/// Our flag goes first, so that one of the operator's wins. A first one that is there already is ours.
pub(super) fn with_flag(
    installed: Option<&InstalledRelease>,
    mut flags: Vec<String>,
) -> Vec<String> {
    if let Some(installed) = installed {
        let is_ours = flags.first().is_some_and(|flag| flag.starts_with(FLAG));
        flags.splice(..usize::from(is_ours), [installed.flag()]);
    }
    flags
}

/// `None` also for a copy of kubelet-rs, which knows no more than we do.
fn minor_in(output: &str) -> Option<u32> {
    let ours = VERSION_SUFFIX.split_inclusive('.').next()?;
    let version = output
        .split_whitespace()
        .find(|word| word.starts_with("v1."))?;
    minor_version(version).filter(|_| !version.contains(ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_is_read_from_what_each_program_prints() {
        for (output, minor) in [
            ("Kubernetes v1.36.3-eks-4f2d\n", Some(36)),
            (
                "k3s version v1.37.0+k3s1 (469d009f)\ngo version go1.26.3\n",
                Some(37),
            ),
            ("v1.38.0\n", Some(38)),
            ("Kubernetes v1.34.3+rs.0.0.9\n", None),
            ("", None),
        ] {
            assert_eq!(minor_in(output), minor, "{output}");
        }
    }

    #[test]
    fn the_flag_replaces_only_our_own() {
        let installed = InstalledRelease {
            program: "kubelet".to_owned(),
            minor: 38,
        };
        let flags = |given: &str| {
            with_flag(
                Some(&installed),
                given.split(' ').map(str::to_owned).collect(),
            )
            .join(" ")
        };
        assert_eq!(
            flags("--emulated-version=1.35 --v=2"),
            "--emulated-version=1.37 --v=2"
        );
        assert_eq!(
            flags("--v=2 --emulated-version=1.35"),
            "--emulated-version=1.37 --v=2 --emulated-version=1.35"
        );
    }
}
