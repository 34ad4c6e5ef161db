//! The store as it is kept on disk for `--offline-autonomy`. The model's fields are its format.

use component::offline::PodAddresses;
use serde::{Deserialize, Serialize};

use super::{Cache, Cached, Store};
use crate::model::{EndpointSlice, NamespacedName, Node, Service};

#[derive(Deserialize, Serialize)]
struct Snapshot<Name, Service, Slice, Node> {
    services: Vec<(Name, Service)>,
    slices: Vec<(Name, Slice)>,
    nodes: Vec<(Name, Node)>,
}

impl Store {
    /// The same objects give the same text.
    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(&Snapshot {
            services: self.services.sorted(),
            slices: self.slices.sorted(),
            nodes: self.nodes.sorted(),
        })
    }

    /// Fills in what the API server has not listed. The first list of each kind replaces it.
    pub fn restore(&mut self, json: &str) -> serde_json::Result<()> {
        let snapshot: Snapshot<NamespacedName, Service, EndpointSlice, Node> =
            serde_json::from_str(json)?;
        self.services.restore(snapshot.services);
        self.nodes.restore(snapshot.nodes);
        for name in self.slices.restore(snapshot.slices) {
            self.index_slice(name, None);
        }
        self.mark_all_dirty();
        Ok(())
    }

    /// Only for the slices that come from disk.
    pub fn follow_local_pods(&mut self, pods: &PodAddresses) {
        for cached in self.slices.by_name.values_mut() {
            let service = self.services.by_name.get(&cached.object.service);
            let publishes_not_ready =
                service.is_some_and(|one| one.object.publish_not_ready_addresses);
            if cached.generation == RESTORED
                && cached.object.follow_local_pods(pods, publishes_not_ready)
            {
                self.dirty.insert(cached.object.service.clone());
            }
        }
    }
}

/// Older than that of any list.
const RESTORED: u32 = 0;

impl<T> Cache<T> {
    fn sorted(&self) -> Vec<(&NamespacedName, &T)> {
        let objects = self.by_name.iter().map(|(name, one)| (name, &one.object));
        let mut objects: Vec<_> = objects.collect();
        objects.sort_unstable_by_key(|(name, _)| *name);
        objects
    }

    /// Returns the names of the objects that were added.
    fn restore(&mut self, mut objects: Vec<(NamespacedName, T)>) -> Vec<NamespacedName> {
        objects.retain(|(name, _)| !self.has_synced && !self.by_name.contains_key(name));
        let names = objects.iter().map(|(name, _)| name.clone()).collect();
        let generation = RESTORED;
        for (name, object) in objects {
            self.by_name
                .insert(name, Box::new(Cached { object, generation }));
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::model::{ObjectEvent, WatchEvent};

    /// As the first release with the setting wrote it. `a` and `b` are pods of this node.
    const ON_DISK: &str = include_str!("snapshot.json");

    fn restored() -> Store {
        let mut store = Store::default();
        store.restore(ON_DISK).unwrap();
        store
    }

    fn ready_ips(store: &Store) -> Vec<String> {
        let (_, slices) = store.service(&NamespacedName::new("n", "web")).unwrap();
        let ready = slices[0].endpoints.iter().filter(|one| one.ready);
        ready.map(|one| one.ip.to_string()).collect()
    }

    #[test]
    fn what_was_stored_is_read_whole() {
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(parse(&restored().to_json().unwrap()), parse(ON_DISK));
    }

    #[test]
    fn local_endpoints_follow_their_pods_even_if_those_swap_addresses() {
        let mut store = restored();
        let at =
            |host: u8, ready| json!({"ips": ["fd00::1", format!("10.0.1.{host}")], "ready": ready});
        for (pods, expected) in [
            (json!({"n/b": at(2, true)}), &["10.0.1.2", "10.0.2.2"][..]),
            (
                json!({"n/a": at(3, true), "n/b": at(2, false)}),
                &["10.0.1.3", "10.0.2.2"],
            ),
            (json!({}), &["10.0.2.2"]),
        ] {
            store.take_dirty();
            store.follow_local_pods(&from_value(pods).unwrap());
            assert_eq!(ready_ips(&store), expected);
            assert_eq!(store.take_dirty().len(), 1);
        }
    }

    #[test]
    fn a_service_that_publishes_pods_that_are_not_ready_goes_on_doing_so() {
        let mut store = Store::default();
        let on_disk = ON_DISK.replace(r#"addresses": false"#, r#"addresses": true"#);
        store.restore(&on_disk).unwrap();
        let pods = json!({"n/a": {"ips": ["10.0.1.9"], "ready": false}});
        store.follow_local_pods(&from_value(pods).unwrap());
        assert_eq!(ready_ips(&store), ["10.0.1.9", "10.0.2.2"]);
    }

    #[test]
    fn a_list_that_began_earlier_removes_what_it_lacks() {
        let mut store = Store::default();
        store.apply(ObjectEvent::Service(WatchEvent::ListStarted));
        store.restore(ON_DISK).unwrap();
        assert!(!store.has_synced() && store.service_names().count() == 1);
        store.apply(ObjectEvent::Service(WatchEvent::ListFinished));
        assert_eq!(store.service_names().count(), 0);
    }
}
