//! The API server: it holds a scenario's objects, and tells the proxy's watches of those that they select.

use std::collections::BTreeMap;

use component::watch::Event;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::file::{NODE_NAME, Object, Step};
use crate::model::Update;
use crate::watches;

/// The objects by `Kind/name`.
pub(super) struct Api(BTreeMap<String, Object>);

impl Api {
    /// It starts with the proxy's own Node, which a step may replace.
    pub fn new() -> Self {
        let node = Object::try_from(json!({
            "kind": "Node",
            "metadata": {"name": NODE_NAME},
            "status": {"addresses": [
                {"type": "InternalIP", "address": "192.168.0.1"},
                {"type": "InternalIP", "address": "fd00:192::1"},
            ]},
        }));
        let node = node.unwrap();
        Self([(key(&node), node)].into())
    }

    pub fn list(&self) -> Vec<Update> {
        let mut updates = vec![
            watches::service_update(Event::Init),
            watches::slice_update(Event::Init, NODE_NAME),
            watches::node_update(Event::Init),
        ];
        updates.extend(self.0.values().map(|object| update(object, true)));
        updates.extend([
            watches::service_update(Event::InitDone),
            watches::slice_update(Event::InitDone, NODE_NAME),
            watches::node_update(Event::InitDone),
        ]);
        updates
    }

    pub fn change(&mut self, step: &Step) -> Vec<Update> {
        let mut updates = Vec::new();
        for key in &step.delete {
            let object = self.0.remove(key);
            let object = object.unwrap_or_else(|| panic!("there is no {key} to delete"));
            updates.push(update(&object, false));
        }
        for object in &step.apply {
            self.0.insert(key(object), object.clone());
            updates.push(update(object, true));
        }
        updates
    }
}

fn key(object: &Object) -> String {
    match object {
        Object::Service(service) => format!("Service/{}", service.name_any()),
        Object::EndpointSlice(slice) => format!("EndpointSlice/{}", slice.name_any()),
        Object::Node(node) => format!("Node/{}", node.name_any()),
    }
}

/// To a watch, an object that it does not select is deleted.
fn update(object: &Object, exists: bool) -> Update {
    match object.clone() {
        Object::Service(service) => {
            let is_seen = exists && selects(watches::SERVICE_SELECTOR, &*service);
            watches::service_update(event(*service, is_seen))
        }
        Object::EndpointSlice(slice) => {
            let is_seen = exists && selects(watches::SLICE_SELECTOR, &*slice);
            watches::slice_update(event(*slice, is_seen), NODE_NAME)
        }
        Object::Node(node) => {
            let is_seen = exists && node.name_any() == NODE_NAME;
            watches::node_update(event(*node, is_seen))
        }
    }
}

fn selects(selector: &str, object: &impl Resource) -> bool {
    let label = selector.strip_prefix('!').expect("a selector by absence");
    !object.labels().contains_key(label)
}

fn event<K: Resource>(object: K, is_seen: bool) -> Event<K> {
    if is_seen {
        Event::Apply(object)
    } else {
        Event::Delete(Box::new(object.meta().clone()))
    }
}
