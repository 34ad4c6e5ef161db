//! The emulated release and the feature gates, as one value that both daemons pass to what decides.

mod gate;
mod release;

use std::collections::BTreeMap;

pub use gate::{Gate, Stage};
pub use release::{Release, UnknownRelease, VERSION_SUFFIX, minor_version};

const ALL_ALPHA: &str = "AllAlpha";
const ALL_BETA: &str = "AllBeta";

/// The gates as they were given, by name.
pub type GivenGates = BTreeMap<String, bool>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features {
    pub release: Release,
    turned_on: GateSet,
    turned_off: GateSet,
}

#[derive(Debug, thiserror::Error)]
#[error("{gate} cannot be turned off in Kubernetes {release}")]
pub struct LockedGate {
    gate: Gate,
    release: Release,
}

impl Features {
    /// The release's defaults.
    pub fn of(release: Release) -> Self {
        Self {
            release,
            ..Self::default()
        }
    }

    /// As upstream's `SetFromMap`: a gate's own name wins over `AllAlpha` and `AllBeta`.
    pub fn new(release: Release, given: &GivenGates) -> Result<Self, LockedGate> {
        let mut features = Self::of(release);
        for &gate in Gate::ALL {
            let stage = gate.stage(release);
            let by_stage = match stage {
                Stage::Alpha => given.get(ALL_ALPHA),
                Stage::BetaOff | Stage::Beta => given.get(ALL_BETA),
                Stage::Absent | Stage::Stable | Stage::Locked => None,
            };
            match given.get(gate.name()).or(by_stage) {
                Some(false) if stage == Stage::Locked => return Err(LockedGate { gate, release }),
                Some(&is_on) => features = features.with(gate, is_on),
                None => {}
            }
        }
        Ok(features)
    }

    pub fn with(mut self, gate: Gate, is_on: bool) -> Self {
        self.turned_on.set(gate, is_on);
        self.turned_off.set(gate, !is_on);
        self
    }

    pub fn enabled(self, gate: Gate) -> bool {
        let is_default = !self.is_turned_off(gate) && gate.stage(self.release).is_on_by_default();
        is_default || self.turned_on.contains(gate)
    }

    /// Whether the operator said no to this gate. A pod's field works in every release unless its gate is turned off,
    /// since the API server may be newer than the node, or have the gate on.
    pub fn is_turned_off(self, gate: Gate) -> bool {
        self.turned_off.contains(gate)
    }
}

/// The names among the given gates that have no effect on a daemon which reads only `effective`.
pub fn inert_gates<'a>(
    given: &'a GivenGates,
    effective: &'a [Gate],
) -> impl Iterator<Item = &'a str> {
    let has_effect = |name: &str| {
        [ALL_ALPHA, ALL_BETA].contains(&name) || effective.iter().any(|gate| gate.name() == name)
    };
    let names = given.keys().map(String::as_str);
    names.filter(move |name| !has_effect(name))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct GateSet(u64);

const _: () = assert!(Gate::ALL.len() <= u64::BITS as usize);

impl GateSet {
    fn contains(self, gate: Gate) -> bool {
        self.0 & (1 << gate as u32) != 0
    }

    fn set(&mut self, gate: Gate, is_member: bool) {
        self.0 &= !(1 << gate as u32);
        self.0 |= u64::from(is_member) << gate as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn features(release: Release, given: &[(&str, bool)]) -> Result<Features, LockedGate> {
        let given = given.iter().map(|(name, is_on)| (name.to_string(), *is_on));
        Features::new(release, &given.collect())
    }

    #[test]
    fn the_release_gives_the_defaults() {
        let gate = Gate::KubeletEnsureSecretPulledImages;
        assert!(!Features::default().enabled(gate));
        assert!(!Features::default().is_turned_off(gate));
        assert!(Features::of(Release::V1_35).enabled(gate));
    }

    #[test]
    fn a_gates_name_wins_over_its_stage() {
        let given = [("AllBeta", false), ("EnvFiles", true), ("AllAlpha", true)];
        let features = features(Release::V1_36, &given).unwrap();
        assert!(features.enabled(Gate::EnvFiles));
        assert!(features.is_turned_off(Gate::HostnameOverride));
        assert!(!features.enabled(Gate::HostnameOverride));
        assert!(features.enabled(Gate::ImageVolume), "it is GA");
        assert!(features.enabled(Gate::PodsAPI));
        assert!(
            !features.enabled(Gate::HugepageAwareEviction),
            "it is absent"
        );
    }

    #[test]
    fn a_locked_gate_cannot_be_turned_off() {
        let given = [("ExecProbeTimeout", false)];
        assert!(features(Release::V1_34, &given).is_ok());
        assert_eq!(
            features(Release::V1_35, &given).unwrap_err().to_string(),
            "ExecProbeTimeout cannot be turned off in Kubernetes 1.35"
        );
    }
}
