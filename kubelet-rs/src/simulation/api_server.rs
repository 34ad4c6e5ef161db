//! The fake API server's objects, with their versions and watches. It has one namespace and validates nothing.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use http::{Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::clock::WallClock;
use crate::spec::PodExt;

pub(super) type ApiResponse = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// A resource, such as `pods`, and a name.
type Key = (String, String);

pub(super) struct ApiServer {
    clock: WallClock,
    objects: BTreeMap<Key, Value>,
    /// Each change as a watch event. Its index is the resource version before the change.
    changes: Vec<(Key, Bytes)>,
    watches: Vec<(Selector, UnboundedSender<Bytes>)>,
    /// Every version of every pod, oldest first.
    pub(super) pod_versions: Vec<(Timestamp, Arc<Pod>)>,
    pub(super) is_reachable: bool,
    /// A watch cannot resume from before this version.
    compacted: usize,
    /// A resource for which the kubelet's requests get 403 Forbidden.
    pub(super) forbidden_resource: Option<&'static str>,
    /// How many DELETEs are to fail halfway: after the grace period is stored, but before the object is removed.
    pub(super) deletes_to_fail: u32,
}

pub(super) struct Selector {
    pub(super) resource: String,
    pub(super) name: Option<String>,
}

impl Selector {
    fn matches(&self, (resource, name): &Key) -> bool {
        self.resource == *resource && self.name.as_ref().is_none_or(|wanted| wanted == name)
    }
}

impl ApiServer {
    pub(super) fn new(clock: WallClock) -> Self {
        Self {
            clock,
            objects: BTreeMap::new(),
            changes: Vec::new(),
            watches: Vec::new(),
            pod_versions: Vec::new(),
            is_reachable: true,
            compacted: 0,
            forbidden_resource: None,
            deletes_to_fail: 0,
        }
    }

    pub(super) fn get(&self, resource: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(resource.to_owned(), name.to_owned()))
    }

    pub(super) fn all(&self, resource: &str) -> impl Iterator<Item = &Value> {
        let of_resource = self
            .objects
            .iter()
            .filter(move |((kind, _), _)| kind == resource);
        of_resource.map(|(_, object)| object)
    }

    /// The pod's last version, even if it has been deleted.
    pub(super) fn pod(&self, uid: &str) -> &Arc<Pod> {
        let mut pods = self.pod_versions.iter().map(|(_, pod)| pod);
        pods.rfind(|pod| pod.pod_uid() == uid).unwrap()
    }

    pub(super) fn put(&mut self, resource: &str, mut object: Value) -> Value {
        let key = (
            resource.to_owned(),
            object["metadata"]["name"].as_str().unwrap().to_owned(),
        );
        let kind = if self.objects.contains_key(&key) {
            "MODIFIED"
        } else {
            "ADDED"
        };
        self.send_watch_event(&key, kind, &mut object);
        if resource == "pods"
            && let Ok(pod) = component::decode::object(&object.to_string())
        {
            self.pod_versions.push((self.clock.now(), pod));
        }
        self.objects.insert(key, object.clone());
        object
    }

    /// Makes the name unique. Event names contain the time, and in paused time many events share one.
    pub(super) fn add_event(&mut self, mut event: Value) -> Value {
        let name = event["metadata"]["name"].as_str().unwrap();
        if self.get("events", name).is_some() {
            event["metadata"]["name"] = format!("{name}.{}", self.changes.len()).into();
        }
        self.put("events", event)
    }

    pub(super) fn remove(&mut self, resource: &str, name: &str) -> Option<Value> {
        let key = (resource.to_owned(), name.to_owned());
        let mut object = self.objects.remove(&key)?;
        self.send_watch_event(&key, "DELETED", &mut object);
        Some(object)
    }

    /// This affects only the kubelet. A test can still change objects.
    pub(super) fn set_reachable(&mut self, is_reachable: bool) {
        self.is_reachable = is_reachable;
        if !is_reachable {
            self.watches.clear();
        }
    }

    /// Ends all watches, and forces the kubelet to list again.
    pub(super) fn compact(&mut self) {
        self.put("leases", json!({"metadata": {"name": "unwatched"}}));
        self.compacted = self.changes.len();
        self.watches.clear();
    }

    fn send_watch_event(&mut self, key: &Key, kind: &str, object: &mut Value) {
        object["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        let line = Bytes::from(format!("{}\n", json!({"type": kind, "object": object})));
        self.watches.retain(|(selector, watch)| {
            !selector.matches(key) || watch.unbounded_send(line.clone()).is_ok()
        });
        self.changes.push((key.clone(), line));
    }

    pub(super) fn list(&self, selector: &Selector) -> Value {
        let selected = self.objects.iter().filter(|(key, _)| selector.matches(key));
        let items: Vec<_> = selected.map(|(_, object)| object).collect();
        json!({"metadata": {"resourceVersion": self.changes.len().to_string()}, "items": items})
    }

    pub(super) fn watch(&mut self, selector: Selector, version: usize) -> ApiResponse {
        if version < self.compacted {
            return error_response(StatusCode::GONE);
        }
        let (sender, lines) = mpsc::unbounded();
        for (_, line) in self.changes[version..]
            .iter()
            .filter(|(key, _)| selector.matches(key))
        {
            sender.unbounded_send(line.clone()).unwrap();
        }
        self.watches.push((selector, sender));
        Response::new(StreamBody::new(lines.map(|line| Ok(Frame::data(line)))).boxed_unsync())
    }
}

pub(super) fn json_response(object: &Value) -> ApiResponse {
    Response::new(Full::from(object.to_string()).boxed_unsync())
}

pub(super) fn error_response(code: StatusCode) -> ApiResponse {
    let mut response =
        json_response(&json!({"kind": "Status", "status": "Failure", "code": code.as_u16()}));
    *response.status_mut() = code;
    response
}
