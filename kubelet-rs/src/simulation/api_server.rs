//! A fake API server: objects with versions, lists, watches and patches. It has one namespace and validates nothing.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use http::{Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::rules;
use super::strategic_merge::merge;
use super::world::{SharedWorld, WallClock};
use crate::spec::PodExt;

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// A resource, such as `pods`, and a name.
type Key = (String, String);

pub(super) struct ApiServer {
    clock: WallClock,
    objects: BTreeMap<Key, Value>,
    /// Each change as a line of a watch. Its position is the resource version before it.
    changes: Vec<(Key, Bytes)>,
    watches: Vec<(Selection, UnboundedSender<Bytes>)>,
    /// Every version of every pod, oldest first.
    pub(super) pod_versions: Vec<(Timestamp, Arc<Pod>)>,
    is_reachable: bool,
    /// A watch cannot resume from before this version.
    compacted: usize,
    /// A resource that the daemon may not read.
    pub(super) refused: Option<&'static str>,
    /// So many DELETEs fail between their two steps: when the grace period is stored, and the object not yet removed.
    pub(super) deletes_to_fail: u32,
}

struct Selection {
    resource: String,
    name: Option<String>,
}

impl Selection {
    fn has(&self, (resource, name): &Key) -> bool {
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
            refused: None,
            deletes_to_fail: 0,
        }
    }

    pub(super) fn get(&self, resource: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(resource.to_owned(), name.to_owned()))
    }

    pub(super) fn all(&self, resource: &str) -> impl Iterator<Item = &Value> {
        let own = self
            .objects
            .iter()
            .filter(move |((kind, _), _)| kind == resource);
        own.map(|(_, object)| object)
    }

    /// Its last version, also if it is gone.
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
        self.announce(&key, kind, &mut object);
        if resource == "pods"
            && let Ok(pod) = component::decode::object(&object.to_string())
        {
            self.pod_versions.push((self.clock.now(), pod));
        }
        self.objects.insert(key, object.clone());
        object
    }

    /// An event is named after its time, and here many have the same.
    fn add_event(&mut self, mut event: Value) -> Value {
        let name = event["metadata"]["name"].as_str().unwrap();
        if self.get("events", name).is_some() {
            event["metadata"]["name"] = format!("{name}.{}", self.changes.len()).into();
        }
        self.put("events", event)
    }

    pub(super) fn remove(&mut self, resource: &str, name: &str) -> Option<Value> {
        let key = (resource.to_owned(), name.to_owned());
        let mut object = self.objects.remove(&key)?;
        self.announce(&key, "DELETED", &mut object);
        Some(object)
    }

    /// While the daemon cannot reach it, others still can.
    pub(super) fn set_reachable(&mut self, is_reachable: bool) {
        self.is_reachable = is_reachable;
        if !is_reachable {
            self.watches.clear();
        }
    }

    /// Ends all watches, and has the daemon list again.
    pub(super) fn compact(&mut self) {
        self.put("leases", json!({"metadata": {"name": "unwatched"}}));
        self.compacted = self.changes.len();
        self.watches.clear();
    }

    fn announce(&mut self, key: &Key, kind: &str, object: &mut Value) {
        object["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        let line = Bytes::from(format!("{}\n", json!({"type": kind, "object": object})));
        self.watches.retain(|(selection, watch)| {
            !selection.has(key) || watch.unbounded_send(line.clone()).is_ok()
        });
        self.changes.push((key.clone(), line));
    }

    fn list(&self, selection: &Selection) -> Value {
        let selected = self.objects.iter().filter(|(key, _)| selection.has(key));
        let items: Vec<_> = selected.map(|(_, object)| object).collect();
        json!({"metadata": {"resourceVersion": self.changes.len().to_string()}, "items": items})
    }

    fn watch(&mut self, selection: Selection, version: usize) -> Answer {
        if version < self.compacted {
            return failure(StatusCode::GONE);
        }
        let (sender, lines) = mpsc::unbounded();
        for (_, line) in self.changes[version..]
            .iter()
            .filter(|(key, _)| selection.has(key))
        {
            sender.unbounded_send(line.clone()).unwrap();
        }
        self.watches.push((selection, sender));
        Response::new(StreamBody::new(lines.map(|line| Ok(Frame::data(line)))).boxed_unsync())
    }
}

impl SharedWorld {
    pub(super) fn api_client(&self) -> kube::Client {
        let world = self.clone();
        let serve = move |request: Request<kube::client::Body>| {
            let world = world.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await.unwrap();
                let body = serde_json::from_slice(&body).unwrap_or_default();
                Ok::<_, Infallible>(world.answer_request(&head, body))
            }
        };
        kube::Client::new(tower::service_fn(serve), "default")
    }

    fn answer_request(&self, head: &http::request::Parts, body: Value) -> Answer {
        if !self.lock().api.is_reachable {
            return failure(StatusCode::SERVICE_UNAVAILABLE);
        }
        let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query: HashMap<_, _> = query.collect();
        let path = head.uri.path().split_once("/v1/").unwrap().1;
        let mut segments = path.trim_start_matches("namespaces/default/").split('/');
        let resource = segments.next().unwrap();
        if self.lock().api.refused == Some(resource) {
            return failure(StatusCode::FORBIDDEN);
        }
        let object = match (head.method.as_str(), segments.next()) {
            ("GET", None) => {
                let name = query
                    .get("fieldSelector")
                    .and_then(|fields| fields.strip_prefix("metadata.name="));
                let selection = Selection {
                    resource: resource.to_owned(),
                    name: name.map(str::to_owned),
                };
                if query.contains_key("watch") {
                    return self
                        .lock()
                        .api
                        .watch(selection, query["resourceVersion"].parse().unwrap());
                }
                Some(self.lock().api.list(&selection))
            }
            ("GET", Some(name)) => self.lock().api.get(resource, name).cloned(),
            ("POST", _) if resource == "events" => Some(self.lock().api.add_event(body)),
            ("POST" | "PUT", _) => Some(self.lock().api.put(resource, body)),
            ("PATCH", Some(name)) => self.patch(resource, name, &body),
            ("DELETE", Some(name)) => {
                self.judge(|world| {
                    rules::deletion(world, body["preconditions"]["uid"].as_str().unwrap())
                });
                let api = &mut self.lock().api;
                if api.deletes_to_fail > 0 {
                    api.deletes_to_fail -= 1;
                    let mut object = api.get(resource, name).unwrap().clone();
                    object["metadata"]["deletionGracePeriodSeconds"] = 0.into();
                    api.put(resource, object);
                    return failure(StatusCode::INTERNAL_SERVER_ERROR);
                }
                api.remove(resource, name)
            }
            _ => panic!("no such request: {} {}", head.method, head.uri),
        };
        object.map_or_else(|| failure(StatusCode::NOT_FOUND), |object| whole(&object))
    }

    fn patch(&self, resource: &str, name: &str, patch: &Value) -> Option<Value> {
        let mut object = self.lock().api.get(resource, name)?.clone();
        merge(&mut object, patch);
        if resource == "pods" {
            let pod = component::decode::object(&object.to_string()).unwrap();
            self.judge(|world| rules::status(world, &pod));
        }
        Some(self.lock().api.put(resource, object))
    }
}

fn whole(object: &Value) -> Answer {
    Response::new(Full::from(object.to_string()).boxed_unsync())
}

fn failure(code: StatusCode) -> Answer {
    let mut answer = whole(&json!({"kind": "Status", "status": "Failure", "code": code.as_u16()}));
    *answer.status_mut() = code;
    answer
}
