//! The releases of Kubernetes that the daemons can stand in for.

use std::fmt;
use std::str::FromStr;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// Our own version, as the build metadata of the one that we report.
pub const VERSION_SUFFIX: &str = concat!("+rs.", env!("CARGO_PKG_VERSION"));

/// The value of `--emulated-version`. The default is what a node is when nothing says otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    #[default]
    V1_34,
    V1_35,
    V1_36,
    V1_37,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a release that this build knows: it knows {oldest} to {newest}",
    oldest = Release::OLDEST,
    newest = Release::NEWEST
)]
pub struct UnknownRelease(pub String);

impl Release {
    pub const ALL: [Self; 4] = [Self::V1_34, Self::V1_35, Self::V1_36, Self::V1_37];
    pub const OLDEST: Self = Self::ALL[0];
    pub const NEWEST: Self = Self::ALL[Self::ALL.len() - 1];

    pub fn minor(self) -> u32 {
        match self {
            Self::V1_34 => 34,
            Self::V1_35 => 35,
            Self::V1_36 => 36,
            Self::V1_37 => 37,
        }
    }

    pub fn from_minor(minor: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.minor() == minor)
    }

    /// The version that a daemon reports, such as `v1.36.0+rs.0.1.0`.
    pub fn version(self) -> String {
        // Nodes have reported 1.34.3 since our first release, and must not seem to go back.
        let patch = if self == Self::V1_34 { 3 } else { 0 };
        format!("v{self}.{patch}{VERSION_SUFFIX}")
    }

    pub fn user_agent(self, program: &str) -> String {
        format!("{program}/{}", self.version())
    }
}

/// The minor version of `1.36`, `v1.36.3+k3s1` and the like, whether or not this build knows that release.
pub fn minor_version(version: &str) -> Option<u32> {
    let rest = version.strip_prefix('v').unwrap_or(version);
    let minor = rest.strip_prefix("1.")?.split(['.', '+', '-']).next()?;
    minor.parse().ok()
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}", self.minor())
    }
}

impl FromStr for Release {
    type Err = UnknownRelease;

    /// Also takes `kube=1.36`, as the control plane's flag of the same name does.
    fn from_str(text: &str) -> Result<Self, UnknownRelease> {
        let version = text.trim();
        minor_version(version.strip_prefix("kube=").unwrap_or(version))
            .and_then(Self::from_minor)
            .ok_or_else(|| UnknownRelease(text.to_owned()))
    }
}

impl<'de> Deserialize<'de> for Release {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_read_from_any_usual_form_of_its_version() {
        for text in ["1.36", "v1.36.3", "v1.36.3+k3s1", "kube=1.36", "1.36+"] {
            assert_eq!(text.parse::<Release>().unwrap(), Release::V1_36, "{text}");
        }
        for release in Release::ALL {
            assert_eq!(release.version().parse::<Release>().unwrap(), release);
        }
    }

    #[test]
    fn an_unknown_release_is_refused_with_the_known_ones() {
        for text in ["1.33", "1.38", "2.36", "1.360", "36", ""] {
            let error = text.parse::<Release>().unwrap_err().to_string();
            assert!(error.ends_with("it knows 1.34 to 1.37"), "{error}");
        }
    }
}
