//! The latest state of the watched objects, and which Services have changed since the last sync.

mod snapshot;

use std::collections::{HashMap, HashSet};
use std::mem;

use jiff::Timestamp;
use smallvec::SmallVec;

use super::endpoint_slice::EndpointSlice;
use super::name::NamespacedName;
use super::node::Node;
use super::service::Service;

/// What a watch reports about the objects of one kind.
#[derive(Debug)]
pub(crate) enum WatchEvent<T> {
    /// An object was added or changed. `None` means that it was deleted, or is one that the proxy ignores.
    Object(NamespacedName, Option<T>),
    /// The object exists but cannot be decoded, so its last known version is kept.
    Undecodable(NamespacedName),
    ListStarted,
    /// Any object that was not reported since the list started has been deleted.
    ListFinished,
}

#[derive(Debug)]
pub(crate) enum ObjectEvent {
    Service(WatchEvent<Service>),
    EndpointSlice(WatchEvent<EndpointSlice>),
    Node(WatchEvent<Node>),
}

#[derive(Default)]
pub(crate) struct Store {
    services: Cache<Service>,
    slices: Cache<EndpointSlice>,
    nodes: Cache<Node>,
    slices_by_service: HashMap<NamespacedName, SmallVec<[NamespacedName; 1]>>,
    /// The Services whose frontends must be derived again.
    dirty: HashSet<NamespacedName>,
    trigger_times: Vec<Timestamp>,
}

impl Store {
    pub fn apply(&mut self, update: ObjectEvent) {
        match update {
            // The reconciler reads the Node at every sync, so its changes need no tracking.
            ObjectEvent::Node(event) => {
                self.nodes.apply(event);
            }
            ObjectEvent::Service(event) => {
                let changed = self.services.apply(event);
                self.dirty.extend(changed.into_iter().map(|(name, _)| name));
            }
            ObjectEvent::EndpointSlice(event) => {
                for (name, old) in self.slices.apply(event) {
                    self.index_slice(name, old);
                }
            }
        }
    }

    fn index_slice(&mut self, name: NamespacedName, old: Option<EndpointSlice>) {
        let old_trigger_time = old.as_ref().and_then(|old| old.last_change_trigger_time);
        if let Some(EndpointSlice { service, .. }) = old {
            let siblings = self.slices_by_service.entry(service.clone()).or_default();
            siblings.retain(|sibling| *sibling != name);
            if siblings.is_empty() {
                self.slices_by_service.remove(&service);
            }
            self.dirty.insert(service);
        }
        if let Some(new) = self.slices.get(&name) {
            // The changes behind the first list were made before the proxy started, and would distort the latency.
            if self.slices.has_synced && new.last_change_trigger_time != old_trigger_time {
                self.trigger_times.extend(new.last_change_trigger_time);
            }
            self.dirty.insert(new.service.clone());
            self.slices_by_service
                .entry(new.service.clone())
                .or_default()
                .push(name);
        }
    }

    /// Whether every kind has been listed once, as an informer's `HasSynced`. Until then, objects may be missing.
    pub fn has_synced(&self) -> bool {
        self.services.has_synced && self.slices.has_synced && self.nodes.has_synced
    }

    pub fn node(&self) -> Option<&Node> {
        self.nodes
            .by_name
            .values()
            .next()
            .map(|cached| &cached.object)
    }

    pub fn service(&self, name: &NamespacedName) -> Option<(&Service, Vec<&EndpointSlice>)> {
        let slices = self
            .slices_by_service
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(|slice| self.slices.get(slice));
        Some((self.services.get(name)?, slices.collect()))
    }

    pub fn service_names(&self) -> impl Iterator<Item = &NamespacedName> {
        self.services.by_name.keys()
    }

    pub fn mark_dirty(&mut self, services: impl IntoIterator<Item = NamespacedName>) {
        self.dirty.extend(services);
    }

    pub fn mark_all_dirty(&mut self) {
        self.dirty.extend(self.services.by_name.keys().cloned());
    }

    pub fn take_dirty(&mut self) -> HashSet<NamespacedName> {
        mem::take(&mut self.dirty)
    }

    /// The trigger times of the EndpointSlice changes since the last call, for the network programming latency metric.
    pub fn take_trigger_times(&mut self) -> Vec<Timestamp> {
        mem::take(&mut self.trigger_times)
    }
}

/// The objects of one kind.
struct Cache<T> {
    /// Boxed, because up to half of a map's slots are empty.
    by_name: HashMap<NamespacedName, Box<Cached<T>>>,
    /// How many lists have started.
    generation: u32,
    has_synced: bool,
}

struct Cached<T> {
    object: T,
    /// The cache's generation when the object was last reported. A list deletes the objects of earlier generations.
    generation: u32,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self {
            by_name: HashMap::new(),
            generation: 0,
            has_synced: false,
        }
    }
}

impl<T: PartialEq> Cache<T> {
    fn get(&self, name: &NamespacedName) -> Option<&T> {
        self.by_name.get(name).map(|cached| &cached.object)
    }

    /// Returns the name and the previous version of each object that changed.
    fn apply(&mut self, event: WatchEvent<T>) -> Vec<(NamespacedName, Option<T>)> {
        let generation = self.generation;
        match event {
            WatchEvent::Object(name, new) => {
                let old = match new {
                    Some(object) => self
                        .by_name
                        .insert(name.clone(), Box::new(Cached { object, generation })),
                    None => self.by_name.remove(&name),
                };
                let old = old.map(|cached| cached.object);
                if old.as_ref() == self.get(&name) {
                    Vec::new()
                } else {
                    vec![(name, old)]
                }
            }
            WatchEvent::Undecodable(name) => {
                if let Some(cached) = self.by_name.get_mut(&name) {
                    cached.generation = generation;
                }
                Vec::new()
            }
            WatchEvent::ListStarted => {
                self.generation += 1;
                Vec::new()
            }
            WatchEvent::ListFinished => {
                self.has_synced = true;
                self.by_name
                    .extract_if(|_, cached| cached.generation != generation)
                    .map(|(name, cached)| (name, Some(cached.object)))
                    .collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn slice(name: &str, service: &str) -> ObjectEvent {
        let metadata = json!({"namespace": "n", "labels": {"kubernetes.io/service-name": service}});
        let object = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": []});
        let slice = EndpointSlice::from_api(serde_json::from_value(object).unwrap(), "node");
        ObjectEvent::EndpointSlice(WatchEvent::Object(NamespacedName::new("n", name), slice))
    }

    fn dirty(store: &mut Store) -> Vec<String> {
        let mut names: Vec<_> = store
            .take_dirty()
            .iter()
            .map(NamespacedName::to_string)
            .collect();
        names.sort();
        names
    }

    #[test]
    fn a_relist_marks_only_changed_services_and_deletes_only_when_finished() {
        let mut store = Store::default();
        store.apply(slice("kept", "a"));
        store.apply(slice("gone", "b"));
        assert_eq!(dirty(&mut store), ["n/a", "n/b"]);
        store.apply(ObjectEvent::EndpointSlice(WatchEvent::ListStarted));
        store.apply(slice("kept", "a"));
        assert_eq!(dirty(&mut store), [""; 0]);
        store.apply(ObjectEvent::EndpointSlice(WatchEvent::ListFinished));
        assert_eq!(dirty(&mut store), ["n/b"]);
    }

    #[test]
    fn an_unreadable_object_is_not_treated_as_deleted() {
        let mut store = Store::default();
        store.apply(slice("s", "a"));
        store.take_dirty();
        store.apply(ObjectEvent::EndpointSlice(WatchEvent::ListStarted));
        store.apply(ObjectEvent::EndpointSlice(WatchEvent::Undecodable(
            NamespacedName::new("n", "s"),
        )));
        store.apply(ObjectEvent::EndpointSlice(WatchEvent::ListFinished));
        assert_eq!(dirty(&mut store), [""; 0]);
        assert!(store.slices.get(&NamespacedName::new("n", "s")).is_some());
    }

    #[test]
    fn a_relabelled_slice_moves_to_its_new_service() {
        let mut store = Store::default();
        store.apply(slice("s", "a"));
        store.take_dirty();
        store.apply(slice("s", "b"));
        assert_eq!(dirty(&mut store), ["n/a", "n/b"]);
        assert_eq!(
            store.slices_by_service.keys().collect::<Vec<_>>(),
            [&NamespacedName::new("n", "b")]
        );
    }

    #[test]
    fn has_synced_only_once_every_kind_is_listed() {
        let mut store = Store::default();
        store.apply(ObjectEvent::Service(WatchEvent::ListFinished));
        store.apply(ObjectEvent::Node(WatchEvent::ListFinished));
        assert!(!store.has_synced());
        store.apply(ObjectEvent::EndpointSlice(WatchEvent::ListFinished));
        assert!(store.has_synced());
    }
}
