//! Detects changes by other programs that may have broken our rules, such as a firewall reload.

use std::io;

use component::Tasks;
use netlink_bindings::nftables::{ChainAttrs, RuleAttrs, TableAttrs};

use super::base_rules::TABLE;
use super::batch::message_type;
use super::connection::{Connection, as_str};
use super::entry::{KUBE_PROXY_TABLE, STANDBY_MARKERS};
use crate::dataplane::error::{Error, NetlinkOperation};
use crate::dataplane::iptables;
use crate::netlink::{Message, Socket};

/// Starts a thread that calls `on_change` whenever another program may have broken our rules.
pub(crate) fn start_monitor(
    connection: &Connection,
    tasks: &Tasks,
    on_change: impl Fn() + Send + 'static,
) -> Result<(), Error> {
    spawn_monitor(connection, tasks, on_change)
        .map_err(|error| Error::Netlink(NetlinkOperation::Monitor, error))
}

fn spawn_monitor(
    connection: &Connection,
    tasks: &Tasks,
    on_change: impl Fn() + Send + 'static,
) -> io::Result<()> {
    let socket = Socket::subscribe(libc::NFNLGRP_NFTABLES)?;
    let own_port_id = connection.port_id()?;
    tasks.spawn_thread("firewall", move || {
        loop {
            let mut is_affected = false;
            let result = socket.receive(|notification| {
                is_affected |=
                    notification.port_id != own_port_id && may_affect_rules(&notification);
            });
            // The only expected error is `ENOBUFS`, which means that notifications were lost.
            if is_affected || result.is_err() {
                on_change();
            }
        }
    })
}

/// This covers our iptables rules too, since iptables-nft stores them in nftables.
fn may_affect_rules(notification: &Message<'_>) -> bool {
    let attributes = notification.attributes();
    let is = |request| notification.message_type == message_type(request);
    // A new rule or policy there may need our accept before it.
    let may_close = |chain| matches!(chain, Some("FORWARD" | "INPUT"));
    // Chains, rules, sets and elements name their table in the attribute where a table has its own name.
    let table = as_str(TableAttrs::new(attributes).get_name());
    let chain_of_rule = || as_str(RuleAttrs::new(attributes).get_chain());
    if table == Some(TABLE) || is(libc::NFT_MSG_DELTABLE) {
        true
    } else if is(libc::NFT_MSG_DELRULE) {
        chain_of_rule().is_some_and(|chain| {
            iptables::is_built_in(chain)
                || table.is_some_and(|table| iptables::is_entry_chain(table, chain))
        })
    } else if is(libc::NFT_MSG_NEWRULE) && table == Some(KUBE_PROXY_TABLE) {
        // kube-proxy's first sync has replaced one marker, so the other has to go.
        chain_of_rule().is_some_and(|chain| STANDBY_MARKERS.names.contains(&chain))
    } else if is(libc::NFT_MSG_NEWRULE) {
        may_close(chain_of_rule())
    } else if is(libc::NFT_MSG_NEWCHAIN) {
        may_close(as_str(ChainAttrs::new(attributes).get_name()))
    } else {
        false
    }
}
