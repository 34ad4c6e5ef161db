//! The sets and chains that the table has even with no Services. Upstream creates its own in `setupNFTables`.
//!
//! Every base chain has the type `nat`, so it sees only the first packet of a connection.

use super::batch::Batch;
use super::entry;
use super::expressions::Verdict;
use super::rule::Rule;
use super::sets::{Field, Set};
use crate::model::Protocol;
use crate::network::NetworkConfig;

pub(super) const TABLE: &str = "proxy-rs";
pub(super) const REJECT_CHAIN: &str = "refuse";
pub(super) const SERVICES_CHAIN: &str = "services";
const POSTROUTING_CHAIN: &str = "postrouting";

/// Adds the table, with the sets and the chain that the frontends' chains refer to.
pub(super) fn add_table(batch: &mut Batch) {
    batch.add_table();
    for set in Set::ALL {
        batch.add_set(set);
    }
    // TCP gets a reset, because the kernel rate-limits ICMP errors but not resets.
    let rules = [
        Rule::new(batch.family)
            .match_protocol(Protocol::Tcp)
            .reject_with_tcp_reset(),
        Rule::new(batch.family).reject(),
    ];
    batch.add_chain(REJECT_CHAIN, &rules);
}

/// Adds the base chains and the `services` chain that they lead to.
pub(super) fn add_base_chains(batch: &mut Batch, network: &NetworkConfig) {
    add_services_chain(batch, network);
    entry::add_entries(batch, SERVICES_CHAIN);
    add_postrouting_chain(batch, network);
}

fn add_services_chain(batch: &mut Batch, network: &NetworkConfig) {
    let family = batch.family;
    let mut rules = vec![
        Rule::new(family).verdict_map(Set::Frontends { node_port: false }),
        Rule::new(family)
            .match_set(Set::ClusterIps)
            .match_non_local(Field::DestinationIp)
            .verdict(Verdict::Goto(REJECT_CHAIN)),
    ];
    rules.extend(network.node_port_cidrs(family).map(|cidr| {
        Rule::new(family)
            .match_cidr(Field::DestinationIp, cidr)
            .match_local(Field::DestinationIp)
            .match_outside_cidr(Field::DestinationIp, family.loopback())
            .verdict_map(Set::Frontends { node_port: true })
    }));
    batch.add_chain(SERVICES_CHAIN, &rules);
}

fn add_postrouting_chain(batch: &mut Batch, network: &NetworkConfig) {
    let rules = [
        // A connection that another table has translated, as for a host port, has skipped our hooks.
        entry::unmark(batch.family),
        Rule::new(batch.family)
            .match_dnat_status()
            .match_set(Set::Hairpins)
            .set_mark(network.masquerade_mark),
        // Clear the mark, or a tunnel's outer packet would inherit it and be masqueraded too.
        Rule::new(batch.family)
            .match_mark(network.masquerade_mark)
            .clear_mark(network.masquerade_mark)
            .masquerade(),
    ];
    batch.add_nat_chain(
        POSTROUTING_CHAIN,
        libc::NF_INET_POST_ROUTING,
        libc::NF_IP_PRI_NAT_SRC,
        &rules,
    );
}
