//! One table of the fake kernel. It panics at a change that the real kernel would refuse.

use std::collections::BTreeMap;

use netlink_bindings::utils::{finalize_nested_header, push_nested_header};

use super::attributes::Attributes;
use super::expressions::{self, Decoded};
use super::uapi::*;
use crate::dataplane::fake::{Listing, Section};
use crate::dataplane::nftables::base_rules::{REJECT_CHAIN, SERVICES_CHAIN};
use crate::dataplane::nftables::sets::{Field, Set};
use crate::model::IpFamily;
use crate::netlink::push_attribute;

pub(super) struct Table {
    family: IpFamily,
    chains: BTreeMap<String, ChainOrSet<Vec<RuleOrElement>>>,
    sets: BTreeMap<String, ChainOrSet<BTreeMap<Vec<u8>, RuleOrElement>>>,
}

struct ChainOrSet<T> {
    /// The attributes of the request that created it.
    attributes: Vec<u8>,
    entries: T,
}

struct RuleOrElement {
    attributes: Vec<u8>,
    decoded: Decoded,
}

impl<T: Default> ChainOrSet<T> {
    fn new(attributes: Attributes<'_>) -> Self {
        Self {
            attributes: attributes.0.to_vec(),
            entries: T::default(),
        }
    }
}

impl Table {
    pub fn new(family: IpFamily) -> Self {
        Self {
            family,
            chains: BTreeMap::new(),
            sets: BTreeMap::new(),
        }
    }

    pub fn apply(&mut self, request: i32, body: Attributes<'_>) {
        let name = |attribute| body.string(attribute).expect("a name");
        match request {
            libc::NFT_MSG_NEWCHAIN => {
                let chain = self.chains.entry(name(NFTA_CHAIN_NAME).into());
                chain.or_insert_with(|| ChainOrSet::new(body));
            }
            libc::NFT_MSG_NEWSET => {
                let set = self.sets.entry(name(NFTA_SET_NAME).into());
                set.or_insert_with(|| ChainOrSet::new(body));
            }
            libc::NFT_MSG_DELCHAIN => self.delete_chain(name(NFTA_CHAIN_NAME)),
            libc::NFT_MSG_DELSET => self.delete_set(name(NFTA_SET_NAME)),
            libc::NFT_MSG_NEWRULE => self.add_rule(name(NFTA_RULE_CHAIN), body),
            libc::NFT_MSG_DELRULE => entries_of(&mut self.chains, name(NFTA_RULE_CHAIN)).clear(),
            libc::NFT_MSG_NEWSETELEM => {
                for element in body
                    .get(NFTA_SET_ELEM_LIST_ELEMENTS)
                    .expect("a list")
                    .items()
                {
                    self.add_element(name(NFTA_SET_ELEM_LIST_SET), element);
                }
            }
            libc::NFT_MSG_DELSETELEM => {
                self.delete_elements(
                    name(NFTA_SET_ELEM_LIST_SET),
                    body.get(NFTA_SET_ELEM_LIST_ELEMENTS),
                );
            }
            _ => panic!("the request {request} is unknown"),
        }
    }

    fn delete_chain(&mut self, name: &str) {
        assert!(self.chains.remove(name).is_some(), "no chain {name}");
        let user = self
            .rules_and_elements()
            .find(|it| it.chain.as_deref() == Some(name));
        assert_eq!(user, None, "the chain {name} is in use");
    }

    fn delete_set(&mut self, name: &str) {
        assert!(self.sets.remove(name).is_some(), "no set {name}");
        let user = self
            .rules_and_elements()
            .find(|it| it.set.as_deref() == Some(name));
        assert_eq!(user, None, "the set {name} is in use");
    }

    fn rules_and_elements(&self) -> impl Iterator<Item = &Decoded> {
        let rules = self.chains.values().flat_map(|chain| &chain.entries);
        let elements = self.sets.values().flat_map(|set| set.entries.values());
        rules.chain(elements).map(|entry| &entry.decoded)
    }

    fn add_rule(&mut self, chain: &str, rule: Attributes<'_>) {
        let list = rule.get(NFTA_RULE_EXPRESSIONS).expect("expressions");
        let decoded = expressions::decode_rule(self.family, list, &|set| {
            self.set_length(set, NFTA_SET_KEY_LEN)
        });
        let entry = self.new_entry(rule, decoded);
        entries_of(&mut self.chains, chain).push(entry);
    }

    fn add_element(&mut self, name: &str, element: Attributes<'_>) {
        let key = key_of(element);
        assert_eq!(key.len(), self.set_length(name, NFTA_SET_KEY_LEN), "{name}");
        let set = Set::from_name(name).expect("only rules fill the other sets");
        let mut decoded = Decoded::default();
        decoded.words.push(set.describe_key(self.family, key));
        if let Some(data) = element.get(NFTA_SET_ELEM_DATA) {
            decoded.words.push(":".into());
            if let Some(Attributes(backend)) = data.get(NFTA_DATA_VALUE) {
                assert_eq!(backend.len(), self.set_length(name, NFTA_SET_DATA_LEN));
                let ip_length = Field::DestinationIp.length(self.family);
                let (ip, port) = backend.split_at(ip_length as usize);
                decoded.words.push(expressions::format_socket(ip, port));
            } else {
                decoded.add_verdict(data);
            }
        }
        let entry = self.new_entry(element, decoded);
        let old = entries_of(&mut self.sets, name).insert(key.to_vec(), entry);
        assert_eq!(old.map(|old| old.decoded), None, "{name} has that key");
    }

    fn delete_elements(&mut self, name: &str, list: Option<Attributes<'_>>) {
        let elements = entries_of(&mut self.sets, name);
        let Some(list) = list else {
            return elements.clear();
        };
        for element in list.items() {
            let key = key_of(element);
            assert!(elements.remove(key).is_some(), "{name} lacks {key:?}");
        }
    }

    fn new_entry(&self, attributes: Attributes<'_>, decoded: Decoded) -> RuleOrElement {
        if let Some(chain) = &decoded.chain {
            assert!(self.chains.contains_key(chain), "no chain {chain}");
        }
        RuleOrElement {
            attributes: attributes.0.to_vec(),
            decoded,
        }
    }

    fn set_length(&self, name: &str, attribute: u16) -> usize {
        let set = self.sets.get(name);
        let set = set.unwrap_or_else(|| panic!("no set {name}"));
        Attributes(&set.attributes)
            .number(attribute)
            .expect("a length") as usize
    }

    /// The attributes of each reply to a request with `NLM_F_DUMP`.
    pub fn dump(&self, request: i32, set: Option<&str>) -> Vec<Vec<u8>> {
        let chains = self.chains.values();
        match (request, set) {
            (libc::NFT_MSG_GETCHAIN, _) => chains.map(|it| it.attributes.clone()).collect(),
            (libc::NFT_MSG_GETSET, _) => {
                let sets = self.sets.values();
                sets.map(|set| set.attributes.clone()).collect()
            }
            (libc::NFT_MSG_GETRULE, _) => {
                let rules = chains.flat_map(|chain| &chain.entries);
                rules.map(|rule| rule.attributes.clone()).collect()
            }
            (libc::NFT_MSG_GETSETELEM, Some(name)) => {
                let elements = self.sets[name].entries.values();
                elements
                    .map(|element| element_reply(name, element))
                    .collect()
            }
            _ => panic!("the request {request} is unknown"),
        }
    }

    pub fn list(&self) -> Listing {
        let family = self.family.select("ip", "ip6");
        let text = |entry: &RuleOrElement| entry.decoded.words.join(" ");
        let mut listing = Listing::new();
        for (name, chain) in &self.chains {
            let hook = describe_hook(Attributes(&chain.attributes));
            let is_base = hook.is_some() || [REJECT_CHAIN, SERVICES_CHAIN].contains(&name.as_str());
            let lines = hook.into_iter().chain(chain.entries.iter().map(text));
            let lines = lines.collect();
            let section = Section { lines, is_base };
            listing.insert(format!("{family} chain {name}"), section);
        }
        for (name, set) in &self.sets {
            let timeout = Attributes(&set.attributes).array(NFTA_SET_TIMEOUT);
            let timeout = timeout.map(|ms| format!("timeout {}s", u64::from_be_bytes(ms) / 1000));
            let lines = timeout.into_iter().chain(set.entries.values().map(text));
            let section = Section {
                lines: lines.collect(),
                is_base: false,
            };
            if !section.lines.is_empty() {
                let kind = Set::from_name(name)
                    .and_then(Set::map_data)
                    .map_or("set", |_| "map");
                listing.insert(format!("{family} {kind} {name}"), section);
            }
        }
        listing
    }
}

fn entries_of<'a, T>(objects: &'a mut BTreeMap<String, ChainOrSet<T>>, name: &str) -> &'a mut T {
    let object = objects.get_mut(name);
    &mut object.unwrap_or_else(|| panic!("no {name}")).entries
}

fn element_reply(set: &str, element: &RuleOrElement) -> Vec<u8> {
    let mut reply = Vec::new();
    push_attribute(
        &mut reply,
        NFTA_SET_ELEM_LIST_SET,
        format!("{set}\0").as_bytes(),
    );
    let list_offset = push_nested_header(&mut reply, NFTA_SET_ELEM_LIST_ELEMENTS);
    push_attribute(&mut reply, NFTA_LIST_ELEM, &element.attributes);
    finalize_nested_header(&mut reply, list_offset);
    reply
}

fn key_of(element: Attributes<'_>) -> &[u8] {
    let key = element
        .get(NFTA_SET_ELEM_KEY)
        .and_then(|key| key.get(NFTA_DATA_VALUE));
    key.expect("a key").0
}

fn describe_hook(chain: Attributes<'_>) -> Option<String> {
    const HOOKS: [&str; 5] = ["prerouting", "input", "forward", "output", "postrouting"];
    let hook = chain.get(NFTA_CHAIN_HOOK)?;
    let kind = chain.string(NFTA_CHAIN_TYPE)?;
    let name = HOOKS[hook.number(NFTA_HOOK_HOOKNUM)? as usize];
    let priority = hook.number(NFTA_HOOK_PRIORITY)?;
    Some(format!("type {kind} hook {name} priority {priority}"))
}
