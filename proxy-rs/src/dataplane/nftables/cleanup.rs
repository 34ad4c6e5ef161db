//! Removes our own table and kube-proxy's.

use std::io;

use super::base_rules::TABLE;
use super::batch::Batch;
use super::connection::Connection;
use super::entry::{self, KUBE_PROXY_TABLE, RUNNING_ENTRIES, STANDBY_ENTRIES, STANDBY_MARKERS};
use crate::dataplane::Error;
use crate::dataplane::in_flight::wait_for_in_flight_packets;
use crate::model::IpFamily;
use crate::netlink::Dump;

/// The hooks of our table in the first release.
const FORMAT_1_ENTRIES: [&str; 2] = ["prerouting", "output"];
/// All that the first release put in kube-proxy's table.
const FORMAT_1_PLACEHOLDER: &str = "replaced-by-proxy-rs";

/// Deletes our table.
///
/// The DNAT base chains are flushed first. During the deletion the rules would still run, but on empty maps, and would
/// reject or drop packets that the next proxy's rules should get.
pub(crate) fn remove_table(connection: &Connection, family: IpFamily) -> Result<(), Error> {
    let chains = chain_names(connection, family, TABLE)?.value;
    if chains.is_empty() {
        return Ok(());
    }
    let mut flush = Batch::new(family, TABLE);
    for chain in &chains {
        if [
            RUNNING_ENTRIES.names,
            STANDBY_ENTRIES.names,
            FORMAT_1_ENTRIES,
        ]
        .as_flattened()
        .contains(&chain.as_str())
        {
            flush.flush_chain(chain);
        }
    }
    connection.commit(flush)?;
    wait_for_in_flight_packets();
    delete_table(connection, family, TABLE)
}

/// Deletes kube-proxy's table if it holds only our chains.
pub(crate) fn remove_placeholder(connection: &Connection, family: IpFamily) -> Result<(), Error> {
    let chains = chain_names(connection, family, KUBE_PROXY_TABLE)?;
    let is_own = |chain: &String| {
        chain == FORMAT_1_PLACEHOLDER || STANDBY_MARKERS.names.contains(&chain.as_str())
    };
    if !chains.value.is_empty() && chains.value.iter().all(is_own) {
        // The dump may have missed the chains of a running kube-proxy.
        if chains.is_interrupted {
            return Err(Error::DumpInterrupted);
        }
        delete_table(connection, family, KUBE_PROXY_TABLE)?;
    }
    Ok(())
}

/// Deletes kube-proxy's table. With `adds_markers`, the same transaction puts our standby markers in a new one, because
/// Calico uses its own nftables mode only while a table of that name has a chain.
pub(crate) fn remove_kube_proxy_table(
    connection: &Connection,
    family: IpFamily,
    adds_markers: bool,
) -> Result<(), Error> {
    let mut batch = Batch::new(family, KUBE_PROXY_TABLE);
    if !chain_names(connection, family, KUBE_PROXY_TABLE)?
        .value
        .is_empty()
    {
        batch.delete_table();
    }
    if adds_markers {
        entry::add_standby_markers(&mut batch);
    }
    connection.commit(batch)
}

/// An interrupted dump proves that the table exists if it has a chain, and is an error otherwise.
///
/// Treats `EINVAL` as no chains. A kernel without nftables returns it for every request, and can run `iptables` mode.
fn chain_names(
    connection: &Connection,
    family: IpFamily,
    table: &str,
) -> Result<Dump<Vec<String>>, Error> {
    match connection.chain_names(family, table) {
        Err(Error::Netlink(_, error)) if error.kind() == io::ErrorKind::InvalidInput => {
            Ok(Dump::default())
        }
        Ok(chains) if chains.is_interrupted && chains.value.is_empty() => {
            Err(Error::DumpInterrupted)
        }
        result => result,
    }
}

fn delete_table(
    connection: &Connection,
    family: IpFamily,
    table: &'static str,
) -> Result<(), Error> {
    let mut batch = Batch::new(family, table);
    batch.delete_table();
    connection.commit(batch)
}

#[cfg(test)]
mod tests {
    use netlink_bindings::nftables::PushChainAttrs;
    use netlink_bindings::traits::Pusher;

    use super::*;
    use crate::dataplane::nftables::connection::Transport;
    use crate::netlink::MessageBuffer;

    /// Every dump is interrupted, and shows only the placeholder chain.
    struct BusyKernel;

    impl Transport for BusyKernel {
        fn port_id(&self) -> io::Result<u32> {
            unreachable!("these tests start no monitor")
        }

        fn execute(&self, _: &MessageBuffer) -> io::Result<()> {
            panic!("nothing may be deleted")
        }

        fn query(&self, _: &MessageBuffer, visit: &mut dyn FnMut(&[u8])) -> io::Result<Dump<()>> {
            let chain = PushChainAttrs::new(Vec::new())
                .push_table_bytes(KUBE_PROXY_TABLE.as_bytes())
                .push_name_bytes(FORMAT_1_PLACEHOLDER.as_bytes());
            visit(chain.as_vec());
            Ok(Dump {
                value: (),
                is_interrupted: true,
            })
        }
    }

    #[test]
    fn an_interrupted_dump_does_not_prove_that_chains_are_absent() {
        let connection = Connection::with_transport(BusyKernel);
        for remove in [remove_placeholder, remove_table] {
            let result = remove(&connection, IpFamily::V4);
            assert!(matches!(result, Err(Error::DumpInterrupted)));
        }
    }
}
