//! Lets our table serve on after the daemon has ended, however it ends, but only until a kube-proxy has taken over.
//!
//! The table serves only connections that have [`ENTRY_MARK`], and clears it. Three markers set it:
//!
//! | Where | It lasts until | It opens our hook that comes |
//! |---|---|---|
//! | The table `proxy-rs-running` | The daemon's netlink socket closes | Before all other NAT |
//! | kube-proxy's table | kube-proxy's first sync in `nftables` mode, or its start in another | After all other NAT |
//! | kube-proxy's iptables chain | Its first sync in `iptables` or `ipvs` mode, or its start in another | The same |
//!
//! So one of the last two lasts until a kube-proxy of any mode has rules of its own, and neither lasts longer.

use std::cell::Cell;
use std::time::{Duration, Instant};

use component::Causes;

use super::Error;

/// A bit of the conntrack mark. The packet's own mark is left alone, since WireGuard's default has this bit.
pub(super) const ENTRY_MARK: u32 = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MarkerState {
    Missing,
    Set,
    /// Another proxy has its rules in that place.
    Replaced,
}

/// Our rules in one of kube-proxy's two places, for one IP family.
pub(super) trait Marker {
    fn state(&self) -> Result<MarkerState, Error>;
    /// Never overwrites a rule, since kube-proxy may have written its own in the meantime.
    fn set(&self) -> Result<(), Error>;
    fn remove(&self) -> Result<(), Error>;
}

/// Only in this place does a running kube-proxy notice that its rules are gone, and write them again.
pub(super) trait IptablesMarker: Marker {
    /// Deletes kube-proxy's canary chain, and returns whether there was one.
    fn take_canary(&self) -> Result<bool, Error>;
    /// Sets the marker in place of kube-proxy's rules.
    fn replace_kube_proxy(&self) -> Result<(), Error>;
}

/// Tells a kube-proxy that has ended from one that runs, which brings its canary back within its sync period.
/// Its `ipvs` mode has no canary and so counts as ended, but it writes all its rules in each period.
pub(super) struct CanaryWatch {
    patience: Duration,
    missing_since: Cell<Option<Instant>>,
}

impl CanaryWatch {
    pub fn new(sync_period: Duration) -> Self {
        Self {
            patience: sync_period.saturating_mul(2),
            missing_since: Cell::new(None),
        }
    }
}

pub(super) struct Markers<'a> {
    pub in_table: &'a dyn Marker,
    pub in_iptables: &'a dyn IptablesMarker,
    /// If not, the table is used only where iptables cannot be.
    pub wants_table: bool,
    pub canary: &'a CanaryWatch,
}

impl Markers<'_> {
    /// A kube-proxy that starts beside us deletes one marker, and only once. So a marker that is missing alone is left
    /// so, unless all our rules are being written.
    pub fn ensure(&self, is_full_sync: bool) -> Result<(), Error> {
        use MarkerState::{Missing, Replaced, Set};
        let (in_table, in_iptables) = (self.in_table.state()?, self.in_iptables.state()?);
        if in_iptables != Replaced {
            self.canary.missing_since.set(None);
        }
        match (in_table, in_iptables) {
            (Replaced, Set) => self.in_iptables.remove(),
            (Replaced, _) if !is_full_sync => {
                tracing::warn!(
                    "a kube-proxy in nftables mode has run beside this proxy; if it is gone, restart this proxy to remove its stale rules"
                );
                Ok(())
            }
            (Set, Replaced) => self.in_table.remove(),
            (_, Replaced) if !is_full_sync => self.replace_kube_proxy_if_ended(),
            // The takeover removes these rules after the first full sync, and a check deals with them after a later one.
            (Replaced, _) | (_, Replaced) => Ok(()),
            (Set, Set) if !self.wants_table => self.in_table.remove(),
            (Set, Set) => Ok(()),
            (Set, Missing) | (Missing, Set) if !is_full_sync => Ok(()),
            _ => {
                let has_iptables = in_iptables == Set || self.try_iptables();
                if in_table == Missing && (self.wants_table || !has_iptables) {
                    self.in_table.set()?;
                }
                Ok(())
            }
        }
    }

    /// Its stale rules would serve during our next restart. One that runs keeps them, to take over when we stop.
    fn replace_kube_proxy_if_ended(&self) -> Result<(), Error> {
        let CanaryWatch {
            patience,
            missing_since,
        } = self.canary;
        let had_canary = self.in_iptables.take_canary()?;
        match missing_since.get() {
            Some(since) if !had_canary && since.elapsed() >= *patience => {
                missing_since.set(None);
                self.in_iptables.replace_kube_proxy()?;
            }
            Some(_) if !had_canary => {}
            _ => missing_since.set(Some(Instant::now())),
        }
        Ok(())
    }

    /// A node need not have iptables. And a kube-proxy that starts may delete the chain while it is being written.
    fn try_iptables(&self) -> bool {
        let log = |error: &Error| tracing::info!(error = %Causes(error), "cannot use iptables, so a switch to kube-proxy's iptables or ipvs mode would interrupt Services");
        let outcome = self.in_iptables.set().or_else(|_| self.in_iptables.set());
        outcome.inspect_err(log).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::MarkerState::{Missing, Replaced, Set};
    use super::*;

    struct Place {
        state: Cell<MarkerState>,
        failures: Cell<u32>,
        is_kube_proxy_running: bool,
    }

    impl Marker for Place {
        fn state(&self) -> Result<MarkerState, Error> {
            Ok(self.state.get())
        }

        fn set(&self) -> Result<(), Error> {
            assert_eq!(self.state.get(), Missing);
            if self.failures.replace(self.failures.get().saturating_sub(1)) > 0 {
                return Err(Error::DumpInterrupted);
            }
            self.state.set(Set);
            Ok(())
        }

        fn remove(&self) -> Result<(), Error> {
            assert_eq!(self.state.replace(Missing), Set);
            Ok(())
        }
    }

    impl IptablesMarker for Place {
        fn take_canary(&self) -> Result<bool, Error> {
            Ok(self.is_kube_proxy_running)
        }

        fn replace_kube_proxy(&self) -> Result<(), Error> {
            assert_eq!(self.state.replace(Set), Replaced);
            Ok(())
        }
    }

    /// The states are those of the table and of iptables.
    fn ensure(before: [MarkerState; 2], circumstances: &str) -> [MarkerState; 2] {
        let [in_table, in_iptables] = before.map(Cell::new);
        let in_table = Place {
            state: in_table,
            failures: Cell::new(0),
            is_kube_proxy_running: false,
        };
        let in_iptables = Place {
            state: in_iptables,
            failures: Cell::new(if circumstances.contains("no iptables") {
                u32::MAX
            } else {
                circumstances.contains("a race").into()
            }),
            is_kube_proxy_running: circumstances.contains("it runs"),
        };
        let markers = Markers {
            in_table: &in_table,
            in_iptables: &in_iptables,
            wants_table: !circumstances.contains("ipvs"),
            canary: &CanaryWatch::new(if circumstances.contains("later") {
                Duration::ZERO
            } else {
                Duration::from_secs(30)
            }),
        };
        for _ in 0..3 {
            markers.ensure(circumstances.contains("full sync")).unwrap();
        }
        [in_table.state.get(), in_iptables.state.get()]
    }

    #[test]
    fn there_is_always_a_marker_until_kube_proxy_has_rules_and_none_afterwards() {
        for (before, circumstances, after) in [
            ([Missing, Missing], "", [Set, Set]),
            ([Missing, Missing], "no iptables", [Set, Missing]),
            ([Missing, Missing], "ipvs", [Missing, Set]),
            ([Missing, Missing], "ipvs, a race", [Missing, Set]),
            ([Missing, Missing], "ipvs, no iptables", [Set, Missing]),
            ([Set, Set], "ipvs", [Missing, Set]),
            ([Missing, Set], "", [Missing, Set]),
            ([Set, Missing], "", [Set, Missing]),
            ([Missing, Set], "full sync", [Set, Set]),
            ([Set, Missing], "full sync", [Set, Set]),
            ([Missing, Replaced], "full sync", [Missing, Replaced]),
            ([Replaced, Missing], "full sync", [Replaced, Missing]),
            ([Set, Replaced], "full sync", [Missing, Replaced]),
            ([Set, Replaced], "", [Missing, Replaced]),
            ([Set, Replaced], "later", [Missing, Set]),
            ([Set, Replaced], "later, it runs", [Missing, Replaced]),
            ([Replaced, Missing], "", [Replaced, Missing]),
            ([Replaced, Set], "", [Replaced, Missing]),
        ] {
            assert_eq!(
                ensure(before, circumstances),
                after,
                "{before:?}, {circumstances}"
            );
        }
    }
}
