//! A fake of the kernel's nftables for tests, which keeps our tables in memory.

mod attributes;
mod expressions;
mod table;
mod uapi;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use attributes::Attributes;
use table::Table;
use uapi::{NFTA_GEN_ID, NFTA_SET_ELEM_LIST_SET, NFTA_TABLE_NAME};

use super::base_rules::TABLE;
use super::connection::Transport;
use super::entry::{KUBE_PROXY_TABLE, RUNNING_TABLE};
use crate::dataplane::fake::Listing;
use crate::model::IpFamily;
use crate::netlink::{Dump, Message, MessageBuffer, nfproto, push_attribute};

const PORT_ID: u32 = 1;

#[derive(Clone, Default)]
pub(crate) struct FakeNftables(Arc<Mutex<Ruleset>>);

#[derive(Default)]
struct Ruleset {
    tables: BTreeMap<IpFamily, Table>,
    generation: u32,
    dumps_to_interrupt: usize,
}

impl FakeNftables {
    /// Makes the next dumps miss their first object, as they may when another program commits meanwhile.
    pub fn interrupt_dumps(&self, count: usize) {
        self.0.lock().unwrap().dumps_to_interrupt = count;
    }

    pub fn list(&self) -> Listing {
        let ruleset = self.0.lock().unwrap();
        ruleset.tables.values().flat_map(Table::list).collect()
    }
}

impl Transport for FakeNftables {
    fn port_id(&self) -> io::Result<u32> {
        Ok(PORT_ID)
    }

    fn execute(&self, requests: &MessageBuffer) -> io::Result<()> {
        let messages: Vec<_> = requests.messages().collect();
        let [begin, changes @ .., end] = &messages[..] else {
            panic!("not a transaction");
        };
        assert_eq!(i32::from(begin.message_type), libc::NFNL_MSG_BATCH_BEGIN);
        assert_eq!(i32::from(end.message_type), libc::NFNL_MSG_BATCH_END);
        let mut ruleset = self.0.lock().unwrap();
        ruleset.generation += 1;
        for message in changes {
            let attributes = Attributes(message.attributes());
            // These two only set the entry mark.
            if let Some(KUBE_PROXY_TABLE | RUNNING_TABLE) = attributes.string(NFTA_TABLE_NAME) {
                continue;
            }
            assert_eq!(attributes.string(NFTA_TABLE_NAME), Some(TABLE));
            let family = family_of(message);
            let tables = &mut ruleset.tables;
            if request_of(message) == libc::NFT_MSG_NEWTABLE {
                tables.entry(family).or_insert_with(|| Table::new(family));
            } else {
                let table = tables.get_mut(&family).expect("a table");
                table.apply(request_of(message), attributes);
            }
        }
        Ok(())
    }

    fn query(&self, request: &MessageBuffer, visit: &mut dyn FnMut(&[u8])) -> io::Result<Dump<()>> {
        let message = request.messages().next().expect("a request");
        let mut ruleset = self.0.lock().unwrap();
        if request_of(&message) == libc::NFT_MSG_GETGEN {
            // Act as if another program had committed, so that every check counts the rules and elements.
            ruleset.generation += 1;
            let mut reply = Vec::new();
            push_attribute(&mut reply, NFTA_GEN_ID, &ruleset.generation.to_be_bytes());
            visit(&reply);
            return Ok(Dump::default());
        }
        if Attributes(message.attributes()).string(NFTA_TABLE_NAME) == Some(KUBE_PROXY_TABLE) {
            return Ok(Dump::default());
        }
        let is_interrupted = ruleset.dumps_to_interrupt > 0;
        ruleset.dumps_to_interrupt = ruleset.dumps_to_interrupt.saturating_sub(1);
        let table = ruleset.tables.get(&family_of(&message));
        let table = table.ok_or(io::ErrorKind::NotFound)?;
        let set = Attributes(message.attributes()).string(NFTA_SET_ELEM_LIST_SET);
        let replies = table.dump(request_of(&message), set);
        for reply in replies.iter().skip(is_interrupted.into()) {
            visit(reply);
        }
        Ok(Dump {
            value: (),
            is_interrupted,
        })
    }
}

fn request_of(message: &Message<'_>) -> i32 {
    let [subsystem, request] = message.message_type.to_be_bytes();
    assert_eq!(i32::from(subsystem), libc::NFNL_SUBSYS_NFTABLES);
    request.into()
}

fn family_of(message: &Message<'_>) -> IpFamily {
    let matches = |family: &IpFamily| message.nfproto() == nfproto(*family);
    IpFamily::ALL.into_iter().find(matches).expect("a family")
}
