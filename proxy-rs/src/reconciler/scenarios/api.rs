//! A fake API server. It holds a scenario's objects, and turns changes to them into watch events.

use std::collections::BTreeMap;

use component::watch::Event;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::file::{NODE_NAME, Object, Step};
use crate::model::ObjectEvent;
use crate::watches;

/// The objects by `Kind/name`.
pub(super) struct FakeApiServer(BTreeMap<String, Object>);

impl FakeApiServer {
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

    pub fn list(&self) -> Vec<ObjectEvent> {
        let mut events = vec![
            watches::service_event(Event::Init),
            watches::endpoint_slice_event(Event::Init, NODE_NAME),
            watches::node_event(Event::Init),
        ];
        events.extend(self.0.values().map(|object| object_event(object, true)));
        events.extend([
            watches::service_event(Event::InitDone),
            watches::endpoint_slice_event(Event::InitDone, NODE_NAME),
            watches::node_event(Event::InitDone),
        ]);
        events
    }

    pub fn apply(&mut self, step: &Step) -> Vec<ObjectEvent> {
        let mut events = Vec::new();
        for key in &step.delete {
            let object = self.0.remove(key);
            let object = object.unwrap_or_else(|| panic!("there is no {key} to delete"));
            events.push(object_event(&object, false));
        }
        for object in &step.apply {
            self.0.insert(key(object), object.clone());
            events.push(object_event(object, true));
        }
        events
    }
}

fn key(object: &Object) -> String {
    match object {
        Object::Service(service) => format!("Service/{}", service.name_any()),
        Object::EndpointSlice(slice) => format!("EndpointSlice/{}", slice.name_any()),
        Object::Node(node) => format!("Node/{}", node.name_any()),
    }
}

/// A watch reports an object that its selector no longer matches as deleted.
fn object_event(object: &Object, exists: bool) -> ObjectEvent {
    match object.clone() {
        Object::Service(service) => {
            let is_selected = exists && selects(watches::SERVICE_SELECTOR, &*service);
            watches::service_event(watch_event(*service, is_selected))
        }
        Object::EndpointSlice(slice) => {
            let is_selected = exists && selects(watches::ENDPOINT_SLICE_SELECTOR, &*slice);
            watches::endpoint_slice_event(watch_event(*slice, is_selected), NODE_NAME)
        }
        Object::Node(node) => {
            let is_selected = exists && node.name_any() == NODE_NAME;
            watches::node_event(watch_event(*node, is_selected))
        }
    }
}

fn selects(selector: &str, object: &impl Resource) -> bool {
    let label = selector.strip_prefix('!').expect("a selector by absence");
    !object.labels().contains_key(label)
}

fn watch_event<K: Resource>(object: K, is_selected: bool) -> Event<K> {
    if is_selected {
        Event::Apply(object)
    } else {
        Event::Delete(Box::new(object.meta().clone()))
    }
}
