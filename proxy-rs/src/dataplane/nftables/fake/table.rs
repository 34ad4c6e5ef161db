//! One table, which takes changes in the order that the kernel demands.

use std::collections::BTreeMap;

use super::expressions::{self, Decoded};
use super::number;
use crate::dataplane::fake::{Listing, Section};
use crate::dataplane::nftables::batch::{
    CHAIN_HOOK, CHAIN_NAME, CHAIN_TYPE, ELEMENT_DATA, ELEMENT_KEY, ELEMENT_LIST, ELEMENT_SET,
    HOOK_NUMBER, HOOK_PRIORITY, LIST_ITEM, RULE_CHAIN, RULE_EXPRESSIONS, SET_DATA_LENGTH,
    SET_KEY_LENGTH, SET_NAME, SET_TIMEOUT,
};
use crate::dataplane::nftables::rule::DATA_VALUE;
use crate::dataplane::nftables::sets::Set;
use crate::dataplane::nftables::skeleton::{REFUSE, SERVICES};
use crate::model::Family;
use crate::netlink::{Value, Writer};

pub(super) struct Table {
    family: Family,
    chains: BTreeMap<String, Object<Vec<Entry>>>,
    sets: BTreeMap<String, Object<BTreeMap<Vec<u8>, Entry>>>,
}

/// A chain or a set, with the attributes that made it.
struct Object<T> {
    attributes: Vec<u8>,
    entries: T,
}

/// A rule or an element.
struct Entry {
    attributes: Vec<u8>,
    decoded: Decoded,
}

impl<T: Default> Object<T> {
    fn new(attributes: Value<'_>) -> Self {
        Self {
            attributes: attributes.0.to_vec(),
            entries: T::default(),
        }
    }
}

impl Table {
    pub fn new(family: Family) -> Self {
        Self {
            family,
            chains: BTreeMap::new(),
            sets: BTreeMap::new(),
        }
    }

    pub fn change(&mut self, request: i32, body: Value<'_>) {
        let name = |kind| body.text(kind).expect("a name");
        match request {
            libc::NFT_MSG_NEWCHAIN => {
                let chain = self.chains.entry(name(CHAIN_NAME).into());
                chain.or_insert_with(|| Object::new(body));
            }
            libc::NFT_MSG_NEWSET => {
                let set = self.sets.entry(name(SET_NAME).into());
                set.or_insert_with(|| Object::new(body));
            }
            libc::NFT_MSG_DELCHAIN => self.delete_chain(name(CHAIN_NAME)),
            libc::NFT_MSG_DELSET => self.delete_set(name(SET_NAME)),
            libc::NFT_MSG_NEWRULE => self.add_rule(name(RULE_CHAIN), body),
            libc::NFT_MSG_DELRULE => named(&mut self.chains, name(RULE_CHAIN)).clear(),
            libc::NFT_MSG_NEWSETELEM => {
                for (_, element) in body.get(ELEMENT_LIST).expect("a list").attributes() {
                    self.add_element(name(ELEMENT_SET), element);
                }
            }
            libc::NFT_MSG_DELSETELEM => {
                self.delete_elements(name(ELEMENT_SET), body.get(ELEMENT_LIST));
            }
            _ => panic!("the request {request} is unknown"),
        }
    }

    fn delete_chain(&mut self, name: &str) {
        assert!(self.chains.remove(name).is_some(), "no chain {name}");
        let user = self.all().find(|it| it.chain.as_deref() == Some(name));
        assert_eq!(user, None, "the chain {name} is in use");
    }

    fn delete_set(&mut self, name: &str) {
        assert!(self.sets.remove(name).is_some(), "no set {name}");
        let user = self.all().find(|it| it.set.as_deref() == Some(name));
        assert_eq!(user, None, "the set {name} is in use");
    }

    fn all(&self) -> impl Iterator<Item = &Decoded> {
        let rules = self.chains.values().flat_map(|chain| &chain.entries);
        let elements = self.sets.values().flat_map(|set| set.entries.values());
        rules.chain(elements).map(|entry| &entry.decoded)
    }

    fn add_rule(&mut self, chain: &str, rule: Value<'_>) {
        let list = rule.get(RULE_EXPRESSIONS).expect("expressions");
        let decoded = expressions::rule(self.family, list, &|set| self.length(set, SET_KEY_LENGTH));
        let entry = self.entry(rule, decoded);
        named(&mut self.chains, chain).push(entry);
    }

    fn add_element(&mut self, name: &str, element: Value<'_>) {
        let key = key_of(element);
        assert_eq!(key.len(), self.length(name, SET_KEY_LENGTH), "{name}");
        let set = shared_set(name).expect("only rules fill the other sets");
        let mut decoded = Decoded::default();
        decoded.words.push(set.describe_key(self.family, key));
        if let Some(data) = element.get(ELEMENT_DATA) {
            decoded.words.push(":".into());
            if let Some(Value(backend)) = data.get(DATA_VALUE) {
                assert_eq!(backend.len(), self.length(name, SET_DATA_LENGTH));
                let (ip, port) = backend.split_at(backend.len() - 4);
                decoded.words.push(expressions::socket(ip, port));
            } else {
                decoded.add_verdict(data);
            }
        }
        let entry = self.entry(element, decoded);
        let old = named(&mut self.sets, name).insert(key.to_vec(), entry);
        assert_eq!(old.map(|old| old.decoded), None, "{name} has that key");
    }

    fn delete_elements(&mut self, name: &str, list: Option<Value<'_>>) {
        let elements = named(&mut self.sets, name);
        let Some(list) = list else {
            return elements.clear();
        };
        for (_, element) in list.attributes() {
            let key = key_of(element);
            assert!(elements.remove(key).is_some(), "{name} lacks {key:?}");
        }
    }

    fn entry(&self, attributes: Value<'_>, decoded: Decoded) -> Entry {
        if let Some(chain) = &decoded.chain {
            assert!(self.chains.contains_key(chain), "no chain {chain}");
        }
        Entry {
            attributes: attributes.0.to_vec(),
            decoded,
        }
    }

    fn length(&self, name: &str, kind: u16) -> usize {
        let set = self.sets.get(name);
        let set = set.unwrap_or_else(|| panic!("no set {name}"));
        number(Value(&set.attributes), kind).expect("a length") as usize
    }

    /// The bodies of the answers to a request with `NLM_F_DUMP`.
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
                let answer = |element: &Entry| {
                    let mut answer = Writer::default();
                    answer.text(ELEMENT_SET, name).nested(ELEMENT_LIST, |list| {
                        list.nested(LIST_ITEM, |item| item.raw(&element.attributes))
                    });
                    answer.as_bytes().to_vec()
                };
                self.sets[name].entries.values().map(answer).collect()
            }
            _ => panic!("the request {request} is unknown"),
        }
    }

    pub fn list(&self) -> Listing {
        let family = self.family.choose("ip", "ip6");
        let text = |entry: &Entry| entry.decoded.words.join(" ");
        let mut listing = Listing::new();
        for (name, chain) in &self.chains {
            let hook = hook(Value(&chain.attributes));
            let is_skeleton = hook.is_some() || [REFUSE, SERVICES].contains(&name.as_str());
            let lines = hook.into_iter().chain(chain.entries.iter().map(text));
            let lines = lines.collect();
            let section = Section { lines, is_skeleton };
            listing.insert(format!("{family} chain {name}"), section);
        }
        for (name, set) in &self.sets {
            let timeout = Value(&set.attributes).array(SET_TIMEOUT);
            let timeout = timeout.map(|ms| format!("timeout {}s", u64::from_be_bytes(ms) / 1000));
            let lines = timeout.into_iter().chain(set.entries.values().map(text));
            let section = Section {
                lines: lines.collect(),
                is_skeleton: false,
            };
            if !section.lines.is_empty() {
                let kind = shared_set(name)
                    .and_then(Set::data)
                    .map_or("set", |_| "map");
                listing.insert(format!("{family} {kind} {name}"), section);
            }
        }
        listing
    }
}

fn named<'a, T>(objects: &'a mut BTreeMap<String, Object<T>>, name: &str) -> &'a mut T {
    let object = objects.get_mut(name);
    &mut object.unwrap_or_else(|| panic!("no {name}")).entries
}

fn shared_set(name: &str) -> Option<Set> {
    Set::ALL.into_iter().find(|set| set.name() == name)
}

fn key_of(element: Value<'_>) -> &[u8] {
    let key = element.get(ELEMENT_KEY).and_then(|key| key.get(DATA_VALUE));
    key.expect("a key").0
}

fn hook(chain: Value<'_>) -> Option<String> {
    const HOOKS: [&str; 5] = ["prerouting", "input", "forward", "output", "postrouting"];
    let hook = chain.get(CHAIN_HOOK)?;
    let kind = chain.text(CHAIN_TYPE)?;
    let name = HOOKS[number(hook, HOOK_NUMBER)? as usize];
    let priority = number(hook, HOOK_PRIORITY)?;
    Some(format!("type {kind} hook {name} priority {priority}"))
}
