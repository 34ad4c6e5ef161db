//! The hooks through which packets enter our table, and the chains that open them. `standby.rs` explains why.

use super::batch::Batch;
use super::connection::Connection;
use super::expressions::Verdict;
use super::rule::Rule;
use crate::dataplane::Error;
use crate::dataplane::standby::ENTRY_MARK;
use crate::model::IpFamily;

pub(super) const RUNNING_TABLE: &str = "proxy-rs-running";
pub(super) const KUBE_PROXY_TABLE: &str = "kube-proxy";
const HOOKS: [i32; 2] = [libc::NF_INET_PRE_ROUTING, libc::NF_INET_LOCAL_OUT];

/// A chain on each of the two hooks that translate destinations.
pub(super) struct HookChains {
    pub names: [&'static str; 2],
    /// The kernel cannot change an existing base chain's priority, so a chain with a new priority needs a new name.
    priority: i32,
}

const RUNNING_MARKERS: HookChains = HookChains {
    names: ["prerouting", "output"],
    priority: libc::NF_IP_PRI_NAT_DST - 2,
};
/// These come first so that Services take precedence over host ports, whichever table is older.
pub(super) const RUNNING_ENTRIES: HookChains = HookChains {
    names: ["running-prerouting", "running-output"],
    priority: libc::NF_IP_PRI_NAT_DST - 1,
};
/// These have the names and the priority of kube-proxy's own, so that it replaces them.
pub(super) const STANDBY_MARKERS: HookChains = HookChains {
    names: ["nat-prerouting", "nat-output"],
    priority: libc::NF_IP_PRI_NAT_DST,
};
pub(super) const STANDBY_ENTRIES: HookChains = HookChains {
    names: ["standby-prerouting", "standby-output"],
    priority: libc::NF_IP_PRI_NAT_DST + 1,
};

impl HookChains {
    fn add(&self, batch: &mut Batch, rule: Rule) {
        let rules = [rule];
        for (name, hook) in self.names.into_iter().zip(HOOKS) {
            batch.add_nat_chain(name, hook, self.priority, &rules);
        }
    }
}

/// Adds the hooks of our table, which lead to `chain`.
pub(super) fn add_entries(batch: &mut Batch, chain: &'static str) {
    for entries in [RUNNING_ENTRIES, STANDBY_ENTRIES] {
        entries.add(batch, unmark(batch.family).verdict(Verdict::Goto(chain)));
    }
}

/// Matches a connection that has the entry mark, and clears that.
pub(super) fn unmark(family: IpFamily) -> Rule {
    Rule::new(family)
        .match_conntrack_mark(ENTRY_MARK)
        .replace_conntrack_mark_bits(ENTRY_MARK, 0)
}

fn mark(family: IpFamily) -> Rule {
    Rule::new(family).replace_conntrack_mark_bits(ENTRY_MARK, ENTRY_MARK)
}

/// No other program can change or delete this table, so it never needs a repair.
pub(super) fn mark_while_running(connection: &Connection, family: IpFamily) -> Result<(), Error> {
    let mut batch = Batch::new(family, RUNNING_TABLE);
    batch.add_owned_table();
    RUNNING_MARKERS.add(&mut batch, mark(family));
    connection.commit(batch)
}

/// Adds kube-proxy's table, and appends to its chains without flushing them.
pub(super) fn add_standby_markers(batch: &mut Batch) {
    batch.add_table();
    for (name, hook) in STANDBY_MARKERS.names.into_iter().zip(HOOKS) {
        batch.declare_nat_chain(name, hook, STANDBY_MARKERS.priority);
        batch.append_rule(name, &mark(batch.family));
    }
}
