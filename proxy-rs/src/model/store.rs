//! The cluster as last heard of, and which Services that news has touched.

use std::collections::{HashMap, HashSet};
use std::mem;

use jiff::Timestamp;

use super::{Name, Node, Service, Slice};

/// What a watch reports about the objects of one kind.
#[derive(Debug)]
pub(crate) enum Watched<T> {
    /// With `None`, the object is gone or is of no concern.
    Object(Name, Option<T>),
    /// The object exists, so what was last heard of it stands.
    Unreadable(Name),
    ListBegins,
    /// Objects that were not reported since the list began are gone.
    ListEnds,
}

#[derive(Debug)]
pub(crate) enum Update {
    Service(Watched<Service>),
    Slice(Watched<Slice>),
    Node(Watched<Node>),
}

#[derive(Default)]
pub(crate) struct Store {
    services: Objects<Service>,
    slices: Objects<Slice>,
    nodes: Objects<Node>,
    slices_of: HashMap<Name, Vec<Name>>,
    touched: HashSet<Name>,
    triggers: Vec<Timestamp>,
}

impl Store {
    pub fn apply(&mut self, update: Update) {
        match update {
            Update::Node(news) => drop(self.nodes.apply(news)),
            Update::Service(news) => self
                .touched
                .extend(self.services.apply(news).into_iter().map(|(name, _)| name)),
            Update::Slice(news) => {
                for (name, old) in self.slices.apply(news) {
                    self.index_slice(name, old);
                }
            }
        }
    }

    fn index_slice(&mut self, name: Name, old: Option<Slice>) {
        let old_trigger = old.as_ref().and_then(|old| old.triggered);
        if let Some(Slice { service, .. }) = old {
            let siblings = self.slices_of.entry(service.clone()).or_default();
            siblings.retain(|sibling| *sibling != name);
            if siblings.is_empty() {
                self.slices_of.remove(&service);
            }
            self.touched.insert(service);
        }
        if let Some(new) = self.slices.get(&name) {
            self.triggers.extend(
                new.triggered
                    .filter(|_| self.slices.listed && new.triggered != old_trigger),
            );
            self.touched.insert(new.service.clone());
            self.slices_of
                .entry(new.service.clone())
                .or_default()
                .push(name);
        }
    }

    /// Until then, a Service or an endpoint that is absent here may well exist.
    pub fn is_complete(&self) -> bool {
        self.services.listed && self.slices.listed && self.nodes.listed
    }

    pub fn node(&self) -> Option<&Node> {
        self.nodes.by_name.values().next().map(|(node, _)| node)
    }

    pub fn service(&self, name: &Name) -> Option<(&Service, Vec<&Slice>)> {
        let slices = self
            .slices_of
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(|slice| self.slices.get(slice));
        Some((self.services.get(name)?, slices.collect()))
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.services.by_name.keys()
    }

    pub fn touch(&mut self, services: impl IntoIterator<Item = Name>) {
        self.touched.extend(services);
    }

    pub fn touch_all(&mut self) {
        self.touched.extend(self.services.by_name.keys().cloned());
    }

    pub fn take_touched(&mut self) -> HashSet<Name> {
        mem::take(&mut self.touched)
    }

    /// The times of the causes of the endpoint changes since the last call.
    pub fn take_triggers(&mut self) -> Vec<Timestamp> {
        mem::take(&mut self.triggers)
    }
}

/// Each object carries the number of the last list that began before it was reported.
struct Objects<T> {
    by_name: HashMap<Name, (T, u32)>,
    list: u32,
    listed: bool,
}

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self {
            by_name: HashMap::new(),
            list: 0,
            listed: false,
        }
    }
}

impl<T: PartialEq> Objects<T> {
    fn get(&self, name: &Name) -> Option<&T> {
        self.by_name.get(name).map(|(object, _)| object)
    }

    /// Gives the objects that changed, as they were before.
    fn apply(&mut self, news: Watched<T>) -> Vec<(Name, Option<T>)> {
        match news {
            Watched::Object(name, new) => {
                let old = match new {
                    Some(new) => self.by_name.insert(name.clone(), (new, self.list)),
                    None => self.by_name.remove(&name),
                };
                let old = old.map(|(old, _)| old);
                if old.as_ref() == self.get(&name) {
                    Vec::new()
                } else {
                    vec![(name, old)]
                }
            }
            Watched::Unreadable(name) => {
                if let Some((_, list)) = self.by_name.get_mut(&name) {
                    *list = self.list;
                }
                Vec::new()
            }
            Watched::ListBegins => {
                self.list += 1;
                Vec::new()
            }
            Watched::ListEnds => {
                self.listed = true;
                let gone = self.by_name.extract_if(|_, (_, list)| *list != self.list);
                gone.map(|(name, (old, _))| (name, Some(old))).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn slice(name: &str, service: &str) -> Update {
        let metadata = json!({"namespace": "n", "labels": {"kubernetes.io/service-name": service}});
        let object = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": []});
        let reduced = Slice::reduce(serde_json::from_value(object).unwrap(), "node");
        Update::Slice(Watched::Object(Name::new("n", name), reduced))
    }

    fn touched(store: &mut Store) -> Vec<String> {
        let mut names: Vec<_> = store.take_touched().iter().map(Name::to_string).collect();
        names.sort();
        names
    }

    #[test]
    fn a_second_list_touches_only_what_changed_and_removes_only_at_its_end() {
        let mut store = Store::default();
        store.apply(slice("kept", "a"));
        store.apply(slice("gone", "b"));
        assert_eq!(touched(&mut store), ["n/a", "n/b"]);
        store.apply(Update::Slice(Watched::ListBegins));
        store.apply(slice("kept", "a"));
        assert_eq!(touched(&mut store), [""; 0]);
        store.apply(Update::Slice(Watched::ListEnds));
        assert_eq!(touched(&mut store), ["n/b"]);
    }

    #[test]
    fn an_object_that_cannot_be_read_is_not_taken_for_deleted() {
        let mut store = Store::default();
        store.apply(slice("s", "a"));
        store.take_touched();
        store.apply(Update::Slice(Watched::ListBegins));
        store.apply(Update::Slice(Watched::Unreadable(Name::new("n", "s"))));
        store.apply(Update::Slice(Watched::ListEnds));
        assert_eq!(touched(&mut store), [""; 0]);
        assert!(store.slices.get(&Name::new("n", "s")).is_some());
    }

    #[test]
    fn a_relabelled_slice_moves_to_its_new_service() {
        let mut store = Store::default();
        store.apply(slice("s", "a"));
        store.take_touched();
        store.apply(slice("s", "b"));
        assert_eq!(touched(&mut store), ["n/a", "n/b"]);
        assert_eq!(
            store.slices_of.keys().collect::<Vec<_>>(),
            [&Name::new("n", "b")]
        );
    }

    #[test]
    fn is_complete_only_once_every_kind_is_listed() {
        let mut store = Store::default();
        store.apply(Update::Service(Watched::ListEnds));
        store.apply(Update::Node(Watched::ListEnds));
        assert!(!store.is_complete());
        store.apply(Update::Slice(Watched::ListEnds));
        assert!(store.is_complete());
    }
}
