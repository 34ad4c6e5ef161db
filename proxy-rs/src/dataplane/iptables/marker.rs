//! The standby marker in kube-proxy's iptables chain.

use super::binaries::{Iptables, Tables};
use super::cleanup::{canary_removal, remove_entries, replacement_with_marker};
use super::entry::marker_rule;
use super::jump_placement::rules_of;
use super::names::{KUBE_PROXY_CANARY, KUBE_SERVICES, NAT};
use super::save_restore::{RestoreScript, Rule};
use crate::dataplane::Error;
use crate::dataplane::standby::{IptablesMarker, Marker, MarkerState};
use crate::model::IpFamily;

/// kube-proxy's own jump, so that it neither adds a second one nor leaves this one when it cleans up.
const JUMP: &str = r#"-m comment --comment "kubernetes service portals" -j KUBE-SERVICES"#;

pub(super) struct ChainMarker {
    iptables: Iptables,
    family: IpFamily,
}

impl ChainMarker {
    pub fn new(family: IpFamily) -> Self {
        Self {
            iptables: Iptables::detect(family),
            family,
        }
    }

    fn missing_jumps(&self) -> Result<Vec<Rule>, Error> {
        let mut missing = Vec::new();
        for chain in ["PREROUTING", "OUTPUT"] {
            if !rules_of(&self.iptables.list(NAT, chain)?).any(|rule| rule == JUMP) {
                missing.push(nat_rule(chain, JUMP.to_owned()));
            }
        }
        Ok(missing)
    }
}

fn nat_rule(chain: &'static str, text: String) -> Rule {
    Rule {
        table: NAT,
        chain,
        text,
    }
}

impl Marker for ChainMarker {
    /// Some versions of iptables report a missing chain like one that they cannot read, so both count as missing.
    fn state(&self) -> Result<MarkerState, Error> {
        let listing = self.iptables.list(NAT, KUBE_SERVICES).unwrap_or_default();
        let rules: Vec<_> = rules_of(&listing).collect();
        Ok(if rules.iter().any(|rule| *rule != marker_rule()) {
            MarkerState::Replaced
        } else if rules.is_empty() || !self.missing_jumps()?.is_empty() {
            MarkerState::Missing
        } else {
            MarkerState::Set
        })
    }

    fn set(&self) -> Result<(), Error> {
        let mut script = RestoreScript::default();
        let listing = self.iptables.list(NAT, KUBE_SERVICES);
        if listing.is_err() {
            script.create_chain(NAT, KUBE_SERVICES);
        }
        if rules_of(&listing.unwrap_or_default()).next().is_none() {
            script.append(&nat_rule(KUBE_SERVICES, marker_rule()));
        }
        for jump in self.missing_jumps()? {
            script.insert(&jump);
        }
        self.iptables.restore(&script)
    }

    fn remove(&self) -> Result<(), Error> {
        remove_entries(self.family)
    }
}

impl IptablesMarker for ChainMarker {
    fn take_canary(&self) -> Result<bool, Error> {
        let saved = self.iptables.save()?;
        self.iptables.restore(&canary_removal(&saved))?;
        Ok(saved.chains().any(|(_, chain)| chain == KUBE_PROXY_CANARY))
    }

    fn replace_kube_proxy(&self) -> Result<(), Error> {
        tracing::warn!(family = %self.family, "removing the rules of a kube-proxy that has run beside this proxy");
        self.iptables
            .restore(&replacement_with_marker(&self.iptables.save()?))
    }
}
