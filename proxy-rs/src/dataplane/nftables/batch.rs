//! Encodes one transaction on one table.

use std::collections::BTreeSet;
use std::time::Duration;

use netlink_bindings::nftables::{
    Nfgenmsg, OpNewsetDo, PushSetelemListAttrs, Request, SetFlags, TableFlags,
};
use netlink_bindings::traits::{NetlinkRequest, Pusher};

use super::expressions::Verdict;
use super::rule::Rule;
use super::sets::{Element, ElementData, Field, MapData, Set};
use super::userdata;
use crate::model::IpFamily;
use crate::netlink::{MessageBuffer, nfproto, push_attribute};

// The kernel reads these as big-endian, but `netlink-bindings` 0.3 writes them in the host's byte order.
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_TIMEOUT: u16 = 11;

/// This many of the longest elements fit in the 64 KiB of one attribute.
const MAX_ELEMENTS_PER_MESSAGE: usize = 400;

/// The netlink message type of an `NFT_MSG_*` request.
pub(super) fn message_type(request: i32) -> u16 {
    u16::from_be_bytes([libc::NFNL_SUBSYS_NFTABLES as u8, request as u8])
}

/// The header of a request about a table of this family.
pub(super) fn header(family: IpFamily) -> Nfgenmsg {
    Nfgenmsg {
        nfgen_family: nfproto(family),
        ..Nfgenmsg::default()
    }
}

/// The header of the messages that begin and end a batch.
fn batch_header() -> Nfgenmsg {
    let mut header = Nfgenmsg::default();
    header.set_res_id(libc::NFNL_SUBSYS_NFTABLES as u16);
    header
}

pub(super) struct Batch {
    pub family: IpFamily,
    table: &'static [u8],
    messages: MessageBuffer,
    request_count: u32,
    size_change: isize,
    reused_sets: BTreeSet<String>,
    /// The chains and sets that the batch creates or reuses.
    declared_names: BTreeSet<String>,
}

impl Batch {
    pub fn new(family: IpFamily, table: &'static str) -> Self {
        let begin = Request::new().op_batch_begin_do(&batch_header());
        Self {
            family,
            table: table.as_bytes(),
            messages: MessageBuffer::from_request(&begin),
            request_count: 0,
            size_change: 0,
            reused_sets: BTreeSet::new(),
            declared_names: BTreeSet::new(),
        }
    }

    /// Ends the batch and returns its messages, or `None` if it is empty.
    pub fn finish(mut self) -> Option<MessageBuffer> {
        let end = Request::new().op_batch_end_do(&batch_header());
        self.messages.push(&end);
        (!self.is_empty()).then_some(self.messages)
    }

    pub fn is_empty(&self) -> bool {
        self.request_count == 0
    }

    /// The messages so far, without the `NFNL_MSG_BATCH_END` that would commit them.
    pub fn without_end(&self) -> &MessageBuffer {
        &self.messages
    }

    /// The number of rules and elements added, minus the number deleted. Flushes are not counted.
    pub fn size_change(&self) -> isize {
        self.size_change
    }

    /// Whether the batch creates or reuses a chain or set of this name.
    pub fn declares(&self, name: &str) -> bool {
        self.declared_names.contains(name)
    }

    fn push(&mut self, request: &impl NetlinkRequest) {
        self.request_count += 1;
        self.messages.push(request);
    }

    pub fn add_table(&mut self) {
        let mut request = Request::new()
            .set_create()
            .op_newtable_do(&header(self.family));
        request.encode().push_name_bytes(self.table);
        self.push(&request);
    }

    /// Adds a table that only this connection can change, and that the kernel deletes when the connection closes.
    pub fn add_owned_table(&mut self) {
        let mut request = Request::new()
            .set_create()
            .op_newtable_do(&header(self.family));
        request
            .encode()
            .push_name_bytes(self.table)
            .push_flags(TableFlags::Owner as u32);
        self.push(&request);
    }

    pub fn delete_table(&mut self) {
        let mut request = Request::new().op_deltable_do(&header(self.family));
        request.encode().push_name_bytes(self.table);
        self.push(&request);
    }

    /// Creates a regular chain, or replaces the rules of an existing one.
    pub fn add_chain(&mut self, name: &str, rules: &[Rule]) {
        let mut request = Request::new()
            .set_create()
            .op_newchain_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name.as_bytes());
        self.push(&request);
        self.replace_rules(name, rules);
    }

    /// Creates a base chain of type `nat` on an `NF_INET_*` hook, or replaces the rules of an existing one.
    pub fn add_nat_chain(&mut self, name: &str, hook: i32, priority: i32, rules: &[Rule]) {
        self.declare_nat_chain(name, hook, priority);
        self.replace_rules(name, rules);
    }

    /// The same, but an existing chain keeps its rules.
    pub fn declare_nat_chain(&mut self, name: &str, hook: i32, priority: i32) {
        let mut request = Request::new()
            .set_create()
            .op_newchain_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name.as_bytes())
            .push_type(c"nat")
            .nested_hook()
            .push_num(hook.cast_unsigned())
            .push_priority(priority);
        self.push(&request);
    }

    fn replace_rules(&mut self, chain: &str, rules: &[Rule]) {
        self.declared_names.insert(chain.to_owned());
        self.flush_chain(chain);
        for rule in rules {
            self.append_rule(chain, rule);
        }
    }

    pub fn append_rule(&mut self, chain: &str, rule: &Rule) {
        self.size_change += 1;
        let mut request = Request::new()
            .set_create()
            .set_append()
            .op_newrule_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_chain_bytes(chain.as_bytes())
            .nested_expressions()
            .as_vec_mut()
            .extend_from_slice(rule.as_bytes());
        self.push(&request);
    }

    pub fn flush_chain(&mut self, name: &str) {
        let mut request = Request::new().op_delrule_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_chain_bytes(name.as_bytes());
        self.push(&request);
    }

    /// Deletes a chain together with its rules, of which there are `rule_count`.
    pub fn delete_chain(&mut self, name: &str, rule_count: usize) {
        self.size_change -= rule_count as isize;
        let mut request = Request::new().op_delchain_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name.as_bytes());
        self.push(&request);
    }

    /// Records the sets that already exist, so that the batch does not create them again. Their types are not
    /// checked, so a set whose type changes needs a new name.
    pub fn reuse_sets(&mut self, names: &[String]) {
        self.reused_sets.extend(names.iter().cloned());
    }

    pub fn add_set(&mut self, set: Set) {
        let Some(mut request) = self.declare_set(set.name(), set.key()) else {
            return;
        };
        match set.map_data() {
            None => {}
            Some(MapData::Verdict) => {
                request
                    .encode()
                    .push_data_type(libc::NFT_DATA_VERDICT)
                    .push_flags(SetFlags::Map as u32);
            }
            Some(MapData::Fields(data)) => {
                request
                    .encode()
                    .push_data_type(userdata::data_type(data, self.family))
                    .push_data_len(Field::total_length(data, self.family))
                    .push_userdata(&userdata::map_typeof(set.key(), data, self.family))
                    .push_flags(SetFlags::Map as u32);
            }
        }
        self.push(&request);
    }

    /// Creates a set of client IPs for session affinity. Rules add the elements, which expire after `timeout`.
    pub fn add_affinity_set(&mut self, name: &str, timeout: Duration) {
        let Some(mut request) = self.declare_set(name, &[Field::SourceIp]) else {
            return;
        };
        request
            .encode()
            .push_flags(SetFlags::Timeout as u32 | SetFlags::Eval as u32);
        let milliseconds = timeout.as_millis() as u64;
        push_attribute(
            &mut request.encode(),
            NFTA_SET_TIMEOUT,
            &milliseconds.to_be_bytes(),
        );
        self.push(&request);
    }

    /// Starts the request that creates a set, or returns `None` if the set is reused.
    fn declare_set(&mut self, name: &str, key: &[Field]) -> Option<OpNewsetDo<'static>> {
        self.declared_names.insert(name.to_owned());
        if self.reused_sets.contains(name) {
            return None;
        }
        let mut request = Request::new()
            .set_create()
            .op_newset_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name.as_bytes());
        // The kernel requires an ID, which only has to be unique within the batch.
        let id = self.request_count;
        push_attribute(&mut request.encode(), NFTA_SET_ID, &id.to_be_bytes());
        request
            .encode()
            .push_key_type(userdata::data_type(key, self.family))
            .push_key_len(Field::total_length(key, self.family));
        Some(request)
    }

    pub fn flush_set(&mut self, set: Set) {
        let mut request = Request::new().op_delsetelem_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_set_bytes(set.name().as_bytes());
        self.push(&request);
    }

    pub fn delete_set(&mut self, name: &str) {
        let mut request = Request::new().op_delset_do(&header(self.family));
        request
            .encode()
            .push_table_bytes(self.table)
            .push_name_bytes(name.as_bytes());
        self.push(&request);
    }

    pub fn add_elements(&mut self, mut elements: Vec<Element>) {
        self.size_change += elements.len() as isize;
        for chunk in split_into_messages(&mut elements) {
            let mut request = Request::new()
                .set_create()
                .op_newsetelem_do(&header(self.family));
            self.encode_elements(request.encode(), chunk);
            self.push(&request);
        }
    }

    pub fn delete_elements(&mut self, mut elements: Vec<Element>) {
        self.size_change -= elements.len() as isize;
        // A deletion names only the key.
        for element in &mut elements {
            element.data = ElementData::None;
        }
        for chunk in split_into_messages(&mut elements) {
            let mut request = Request::new().op_delsetelem_do(&header(self.family));
            self.encode_elements(request.encode(), chunk);
            self.push(&request);
        }
    }

    /// `elements` must be of one set, and not empty.
    fn encode_elements(&self, message: PushSetelemListAttrs<&mut Vec<u8>>, elements: &[Element]) {
        let mut list = message
            .push_table_bytes(self.table)
            .push_set_bytes(elements[0].set.name().as_bytes())
            .nested_elements();
        for element in elements {
            let item = list
                .nested_elem()
                .nested_key()
                .push_value(&element.key)
                .end_nested();
            let item = match &element.data {
                ElementData::None => item,
                ElementData::Value(value) => item.nested_data().push_value(value).end_nested(),
                ElementData::Goto(chain) => Verdict::Goto(chain).encode(item.nested_data()),
            };
            list = item.end_nested();
        }
    }
}

/// Groups elements by set, in chunks that each fit in one message.
fn split_into_messages(elements: &mut [Element]) -> impl Iterator<Item = &[Element]> {
    elements.sort_unstable_by_key(|element| element.set);
    elements
        .chunk_by(|a, b| a.set == b.set)
        .flat_map(|of_one_set| of_one_set.chunks(MAX_ELEMENTS_PER_MESSAGE))
}
