//! The kernel's end of the netlink socket, with our tables in memory.

mod expressions;
mod table;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use table::Table;

use super::TABLE;
use super::batch::{ELEMENT_SET, TABLE_NAME};
use super::connection::{GENERATION_ID, Transport};
use crate::dataplane::fake::Listing;
use crate::model::Family;
use crate::netlink::{Message, Value, Writer, family_number};

#[derive(Clone, Default)]
pub(crate) struct Netfilter(Arc<Mutex<Ruleset>>);

#[derive(Default)]
struct Ruleset {
    tables: BTreeMap<Family, Table>,
    generation: u32,
}

impl Netfilter {
    pub fn list(&self) -> Listing {
        let ruleset = self.0.lock().unwrap();
        ruleset.tables.values().flat_map(Table::list).collect()
    }
}

impl Transport for Netfilter {
    fn port(&self) -> io::Result<u32> {
        Ok(1)
    }

    fn execute(&self, requests: &Writer) -> io::Result<()> {
        let messages: Vec<_> = requests.messages().collect();
        let [begin, changes @ .., end] = &messages[..] else {
            panic!("not a transaction");
        };
        assert_eq!(i32::from(begin.kind), libc::NFNL_MSG_BATCH_BEGIN);
        assert_eq!(i32::from(end.kind), libc::NFNL_MSG_BATCH_END);
        let mut ruleset = self.0.lock().unwrap();
        ruleset.generation += 1;
        for message in changes {
            assert_eq!(message.body().text(TABLE_NAME), Some(TABLE));
            let family = family_of(message);
            let tables = &mut ruleset.tables;
            if request_of(message) == libc::NFT_MSG_NEWTABLE {
                tables.entry(family).or_insert_with(|| Table::new(family));
            } else {
                let table = tables.get_mut(&family).expect("a table");
                table.change(request_of(message), message.body());
            }
        }
        Ok(())
    }

    fn query(&self, request: &Writer, visit: &mut dyn FnMut(Value<'_>)) -> io::Result<()> {
        let message = request.messages().next().expect("a request");
        let mut ruleset = self.0.lock().unwrap();
        if request_of(&message) == libc::NFT_MSG_GETGEN {
            // Someone else is always busy, so that each check counts the rules and elements.
            ruleset.generation += 1;
            let mut answer = Writer::default();
            answer.number(GENERATION_ID, ruleset.generation);
            visit(Value(answer.as_bytes()));
            return Ok(());
        }
        let table = ruleset.tables.get(&family_of(&message));
        let table = table.ok_or(io::ErrorKind::NotFound)?;
        for answer in table.dump(request_of(&message), message.body().text(ELEMENT_SET)) {
            visit(Value(&answer));
        }
        Ok(())
    }
}

fn request_of(message: &Message<'_>) -> i32 {
    let [subsystem, request] = message.kind.to_be_bytes();
    assert_eq!(i32::from(subsystem), libc::NFNL_SUBSYS_NFTABLES);
    request.into()
}

fn family_of(message: &Message<'_>) -> Family {
    let is_meant = |family: &Family| message.family() == Some(family_number(*family));
    Family::BOTH.into_iter().find(is_meant).expect("a family")
}

fn number(attributes: Value<'_>, kind: u16) -> Option<i32> {
    attributes.array(kind).map(i32::from_be_bytes)
}
