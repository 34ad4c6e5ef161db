//! Living with others who use nftables: kube-proxy before us, Calico, and whoever flushes the firewall.

use std::io;

use component::Tasks;

use super::batch::{Batch, CHAIN_NAME, RULE_CHAIN, TABLE_NAME, message_type};
use super::skeleton::ENTRANCES;
use super::{Connection, TABLE};
use crate::config::Mode;
use crate::dataplane::{Error, iptables, let_packets_pass};
use crate::model::Family;
use crate::netlink::{Message, Socket};

const UPSTREAM_TABLE: &str = "kube-proxy";
/// Calico chooses its own nftables mode when kube-proxy's table has a chain. This empty one keeps that choice as it was.
const PLACEHOLDER: &str = "replaced-by-proxy-rs";

/// The entrances are closed first. While a table is being deleted its rules still run, but on empty maps, and so they
/// would refuse or drop what the next proxy's rules should get.
pub(crate) fn remove_table(connection: &Connection, family: Family) -> Result<(), Error> {
    let chains = chains(connection, family, TABLE)?;
    if chains.is_empty() {
        return Ok(());
    }
    let mut closing = Batch::new(family, TABLE);
    chains
        .iter()
        .filter(|chain| ENTRANCES.contains(&chain.as_str()))
        .for_each(|chain| closing.flush_chain(chain));
    connection.commit(closing)?;
    let_packets_pass();
    delete(connection, family, TABLE)
}

pub(crate) fn remove_placeholder(connection: &Connection, family: Family) -> Result<(), Error> {
    let is_ours = chains(connection, family, UPSTREAM_TABLE)? == [PLACEHOLDER];
    if is_ours {
        delete(connection, family, UPSTREAM_TABLE)
    } else {
        Ok(())
    }
}

/// Removes kube-proxy's rules. Its table stays where kube-proxy would have one in this mode, or had one until now.
pub(crate) fn retire_upstream(
    connection: &Connection,
    family: Family,
    mode: Mode,
) -> Result<(), Error> {
    let existed = !chains(connection, family, UPSTREAM_TABLE)?.is_empty();
    let mut batch = Batch::new(family, UPSTREAM_TABLE);
    if existed {
        batch.delete_table();
    }
    if mode == Mode::Nftables || (mode == Mode::Ebpf && existed) {
        batch.add_table();
        batch.add_chain(PLACEHOLDER, &[]);
    }
    connection.commit(batch)
}

/// A kernel without nftables, where `iptables` mode may run, calls every request invalid.
fn chains(connection: &Connection, family: Family, table: &str) -> Result<Vec<String>, Error> {
    match connection.chains(family, table) {
        Err(Error::Netlink(_, error)) if error.kind() == io::ErrorKind::InvalidInput => {
            Ok(Vec::new())
        }
        outcome => outcome,
    }
}

fn delete(connection: &Connection, family: Family, table: &'static str) -> Result<(), Error> {
    let mut batch = Batch::new(family, table);
    batch.delete_table();
    connection.commit(batch)
}

/// Calls `alarm`, from a thread of its own, when someone else makes a change that may have harmed our rules.
pub(crate) fn watch(
    connection: &Connection,
    tasks: &Tasks,
    alarm: impl Fn() + Send + 'static,
) -> Result<(), Error> {
    let start = || {
        let (socket, own_port) = (
            Socket::open(1 << (libc::NFNLGRP_NFTABLES - 1))?,
            connection.port()?,
        );
        tasks.spawn_thread("firewall", move || {
            loop {
                let mut harmed = false;
                let outcome = socket
                    .receive(|change| harmed |= change.sender != own_port && may_harm(&change));
                // The one error to expect says that notifications were lost.
                if harmed || outcome.is_err() {
                    alarm();
                }
            }
        })
    };
    start().map_err(|error| Error::Netlink("watch nftables", error))
}

fn may_harm(change: &Message<'_>) -> bool {
    let (body, is) = (change.body(), |request| {
        change.kind == message_type(request)
    });
    body.text(TABLE_NAME) == Some(TABLE)
        || is(libc::NFT_MSG_DELTABLE)
        || (is(libc::NFT_MSG_DELRULE) && body.text(RULE_CHAIN).is_some_and(iptables::is_built_in))
        || (is(libc::NFT_MSG_NEWCHAIN) && body.text(CHAIN_NAME) == Some("FORWARD"))
}
