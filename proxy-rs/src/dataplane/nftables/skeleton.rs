//! The part of the table that is there whatever the Services.
//!
//! All of it hangs from NAT hooks, which see only the first packet of a connection.

use super::batch::Batch;
use super::rule::{Rule, Verdict};
use super::sets::{Field, Set};
use crate::network::Network;

pub(super) const REFUSE: &str = "refuse";
pub(super) const SERVICES: &str = "services";
const PREROUTING: &str = "prerouting";
const OUTPUT: &str = "output";
const POSTROUTING: &str = "postrouting";
/// Only through these does a packet reach the frontends.
pub(super) const ENTRANCES: [&str; 2] = [PREROUTING, OUTPUT];

/// One step before the usual place, so that Services come before host ports whoever made their table first.
const DESTINATION_PRIORITY: i32 = libc::NF_IP_PRI_NAT_DST - 1;

/// What the frontends' chains refer to.
pub(super) fn add_base(batch: &mut Batch) {
    let rule = Rule::new(batch.family);
    batch.add_table();
    Set::ALL.into_iter().for_each(|set| batch.add_set(set));
    // The kernel limits the rate of ICMP errors, but not of resets.
    batch.add_chain(REFUSE, &[rule.clone().if_tcp().reset(), rule.reject()]);
}

/// A hook cannot be moved: to change its priority, change its name.
pub(super) fn add_hooks(batch: &mut Batch, network: &Network) {
    let family = batch.family;
    let rule = || Rule::new(family);
    let mut services = vec![
        rule().dispatch(Set::Frontends { node_port: false }),
        rule()
            .if_in(Set::ClusterIps)
            .if_local(Field::Destination, false)
            .then(Verdict::Goto(REFUSE)),
    ];
    services.extend(network.node_port_ranges(family).map(|range| {
        let to_node = rule()
            .within(Field::Destination, range)
            .if_local(Field::Destination, true);
        to_node
            .not_within(Field::Destination, family.loopback())
            .dispatch(Set::Frontends { node_port: true })
    }));
    batch.add_chain(SERVICES, &services);
    for (name, hook) in [
        (PREROUTING, libc::NF_INET_PRE_ROUTING),
        (OUTPUT, libc::NF_INET_LOCAL_OUT),
    ] {
        batch.add_nat_hook(
            name,
            hook,
            DESTINATION_PRIORITY,
            &[rule().then(Verdict::Goto(SERVICES))],
        );
    }

    // A tunnel's outer packet inherits the mark, and would be masqueraded too if it were left set.
    let masquerading = [
        rule()
            .if_translated()
            .if_in(Set::Hairpins)
            .set_mark(network.mark, true),
        rule()
            .has_mark(network.mark)
            .set_mark(network.mark, false)
            .masquerade(),
    ];
    batch.add_nat_hook(
        POSTROUTING,
        libc::NF_INET_POST_ROUTING,
        libc::NF_IP_PRI_NAT_SRC,
        &masquerading,
    );
}
