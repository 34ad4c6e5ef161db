//! One transaction on one table. The attributes' numbers are those of `linux/netfilter/nf_tables.h`.

use std::collections::BTreeSet;

use libc::{NLM_F_APPEND, NLM_F_CREATE};

use super::rule::{DATA_VALUE, Rule, Verdict};
use super::sets::{Data, Element, Field, Set};
use crate::model::Family;
use crate::netlink::Writer;

/// The first attribute of every kind of message.
pub(super) const TABLE_NAME: u16 = 1;
pub(super) const CHAIN_NAME: u16 = 3;
pub(super) const CHAIN_HOOK: u16 = 4;
pub(super) const CHAIN_TYPE: u16 = 7;
pub(super) const HOOK_NUMBER: u16 = 1;
pub(super) const HOOK_PRIORITY: u16 = 2;
pub(super) const RULE_CHAIN: u16 = 2;
pub(super) const RULE_EXPRESSIONS: u16 = 4;
pub(super) const SET_NAME: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_TYPE: u16 = 4;
pub(super) const SET_KEY_LENGTH: u16 = 5;
const SET_DATA_TYPE: u16 = 6;
pub(super) const SET_DATA_LENGTH: u16 = 7;
const SET_ID: u16 = 10;
pub(super) const SET_TIMEOUT: u16 = 11;
const SET_USER_DATA: u16 = 13;
pub(super) const ELEMENT_SET: u16 = 2;
pub(super) const ELEMENT_LIST: u16 = 3;
pub(super) const ELEMENT_KEY: u16 = 1;
pub(super) const ELEMENT_DATA: u16 = 2;
pub(super) const LIST_ITEM: u16 = 1;

const SUBSYSTEM: u8 = libc::NFNL_SUBSYS_NFTABLES as u8;
/// So many of the longest elements fit in one attribute.
const ELEMENTS_PER_MESSAGE: usize = 400;

pub(super) fn message_type(request: i32) -> u16 {
    u16::from_be_bytes([SUBSYSTEM, request as u8])
}

pub(super) struct Batch {
    pub family: Family,
    table: &'static str,
    messages: Writer,
    count: u32,
    growth: isize,
    kept_sets: BTreeSet<String>,
    /// The chains and sets that were asked for.
    names: BTreeSet<String>,
}

impl Batch {
    pub fn new(family: Family, table: &'static str) -> Self {
        let mut messages = Writer::default();
        messages.batch_mark(libc::NFNL_MSG_BATCH_BEGIN, SUBSYSTEM);
        Self {
            family,
            table,
            messages,
            count: 0,
            growth: 0,
            kept_sets: BTreeSet::new(),
            names: BTreeSet::new(),
        }
    }

    /// `None` if there is nothing to do.
    pub fn finish(mut self) -> Option<Writer> {
        self.messages
            .batch_mark(libc::NFNL_MSG_BATCH_END, SUBSYSTEM);
        (self.count > 0).then_some(self.messages)
    }

    pub fn unfinished(&self) -> &Writer {
        &self.messages
    }

    /// The rules and elements added, less those deleted one by one.
    pub fn growth(&self) -> isize {
        self.growth
    }

    pub fn names(&self) -> &BTreeSet<String> {
        &self.names
    }

    fn push(&mut self, request: i32, flags: i32, body: impl FnOnce(&mut Writer) -> &mut Writer) {
        self.count += 1;
        self.messages
            .message(message_type(request), flags, self.family, |message| {
                body(message.text(TABLE_NAME, self.table));
            });
    }

    pub fn add_table(&mut self) {
        self.push(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE, |table| table);
    }

    pub fn delete_table(&mut self) {
        self.push(libc::NFT_MSG_DELTABLE, 0, |table| table);
    }

    pub fn flush_chain(&mut self, name: &str) {
        self.push(libc::NFT_MSG_DELRULE, 0, |rule| rule.text(RULE_CHAIN, name));
    }

    /// A chain that exists gets these rules in place of its own.
    pub fn add_chain(&mut self, name: &str, rules: &[Rule]) {
        self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| {
            chain.text(CHAIN_NAME, name)
        });
        self.set_rules(name, rules);
    }

    pub fn add_nat_hook(&mut self, name: &str, hook: i32, priority: i32, rules: &[Rule]) {
        self.push(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, |chain| {
            chain
                .text(CHAIN_NAME, name)
                .text(CHAIN_TYPE, "nat")
                .nested(CHAIN_HOOK, |place| {
                    place
                        .number(HOOK_NUMBER, hook.cast_unsigned())
                        .number(HOOK_PRIORITY, priority.cast_unsigned())
                })
        });
        self.set_rules(name, rules);
    }

    fn set_rules(&mut self, chain: &str, rules: &[Rule]) {
        self.names.insert(chain.to_owned());
        self.flush_chain(chain);
        self.growth += rules.len() as isize;
        for rule in rules {
            self.push(
                libc::NFT_MSG_NEWRULE,
                NLM_F_CREATE | NLM_F_APPEND,
                |message| {
                    message
                        .text(RULE_CHAIN, chain)
                        .nested(RULE_EXPRESSIONS, |list| list.raw(rule.as_bytes()))
                },
            );
        }
    }

    /// Its rules go with it.
    pub fn delete_chain(&mut self, name: &str, rules: usize) {
        self.growth -= rules as isize;
        self.push(libc::NFT_MSG_DELCHAIN, 0, |chain| {
            chain.text(CHAIN_NAME, name)
        });
    }

    pub fn add_set(&mut self, set: Set) {
        let family = self.family;
        self.declare_set(set.name(), set.key(), |message| {
            match set.data() {
                None => return message,
                Some([]) => message.number(SET_DATA_TYPE, libc::NFT_DATA_VERDICT),
                Some(fields) => message
                    .number(SET_DATA_TYPE, Field::type_of(fields, family))
                    .number(SET_DATA_LENGTH, Field::length_of(fields, family))
                    .bytes(SET_USER_DATA, &set.description(family)),
            };
            message.number(SET_FLAGS, libc::NFT_SET_MAP as u32)
        });
    }

    /// A set of addresses that rules fill, and that forgets each after a time.
    pub fn add_client_set(&mut self, name: &str, seconds: u32) {
        let (flags, milliseconds) = (
            libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL,
            u64::from(seconds) * 1000,
        );
        self.declare_set(name, &[Field::Source], |set| {
            set.number(SET_FLAGS, flags as u32)
                .bytes(SET_TIMEOUT, &milliseconds.to_be_bytes())
        });
    }

    /// Notes the sets that are there already. They are taken as they are, so a set of another type needs another name.
    pub fn keep_sets(&mut self, names: &[String]) {
        self.kept_sets.extend(names.iter().cloned());
    }

    fn declare_set(
        &mut self,
        name: &str,
        key: &[Field],
        rest: impl FnOnce(&mut Writer) -> &mut Writer,
    ) {
        self.names.insert(name.to_owned());
        if self.kept_sets.contains(name) {
            return;
        }
        let (id, kind, length) = (
            self.count,
            Field::type_of(key, self.family),
            Field::length_of(key, self.family),
        );
        self.push(libc::NFT_MSG_NEWSET, NLM_F_CREATE, |set| {
            rest(
                set.text(SET_NAME, name)
                    .number(SET_ID, id)
                    .number(SET_KEY_TYPE, kind)
                    .number(SET_KEY_LENGTH, length),
            )
        });
    }

    pub fn flush_set(&mut self, set: Set) {
        self.push(libc::NFT_MSG_DELSETELEM, 0, |elements| {
            elements.text(ELEMENT_SET, set.name())
        });
    }

    pub fn delete_set(&mut self, name: &str) {
        self.push(libc::NFT_MSG_DELSET, 0, |set| set.text(SET_NAME, name));
    }

    pub fn add_elements(&mut self, elements: Vec<Element>) {
        self.growth += elements.len() as isize;
        self.push_elements(libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, elements);
    }

    pub fn delete_elements(&mut self, mut elements: Vec<Element>) {
        self.growth -= elements.len() as isize;
        elements
            .iter_mut()
            .for_each(|element| element.data = Data::None);
        self.push_elements(libc::NFT_MSG_DELSETELEM, 0, elements);
    }

    fn push_elements(&mut self, request: i32, flags: i32, mut elements: Vec<Element>) {
        elements.sort_unstable_by_key(|element| element.set);
        for run in elements
            .chunk_by(|a, b| a.set == b.set)
            .flat_map(|set| set.chunks(ELEMENTS_PER_MESSAGE))
        {
            self.push(request, flags, |message| {
                message.text(ELEMENT_SET, run[0].set.name());
                message.nested(ELEMENT_LIST, |list| run.iter().fold(list, write_element))
            });
        }
    }
}

fn write_element<'a>(list: &'a mut Writer, element: &Element) -> &'a mut Writer {
    list.nested(LIST_ITEM, |item| {
        item.nested(ELEMENT_KEY, |key| key.bytes(DATA_VALUE, &element.key));
        match &element.data {
            Data::None => item,
            Data::Value(value) => item.nested(ELEMENT_DATA, |data| data.bytes(DATA_VALUE, value)),
            Data::Goto(chain) => item.nested(ELEMENT_DATA, |data| Verdict::Goto(chain).write(data)),
        }
    })
}
