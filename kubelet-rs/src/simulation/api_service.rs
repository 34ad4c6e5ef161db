//! The fake API server's HTTP interface.

use std::collections::HashMap;
use std::convert::Infallible;

use http::{Request, StatusCode};
use serde_json::Value;

use super::api_server::{ApiResponse, Selector, error_response, json_response};
use super::invariants;
use super::strategic_merge::merge;
use super::world::SharedWorld;

impl SharedWorld {
    pub(super) fn api_client(&self) -> kube::Client {
        let world = self.clone();
        let serve = move |request: Request<kube::client::Body>| {
            let world = world.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await.unwrap();
                let body = serde_json::from_slice(&body).unwrap_or_default();
                Ok::<_, Infallible>(world.handle_request(&head, body))
            }
        };
        kube::Client::new(tower::service_fn(serve), "default")
    }

    fn handle_request(&self, head: &http::request::Parts, body: Value) -> ApiResponse {
        if !self.lock().api.is_reachable {
            return error_response(StatusCode::SERVICE_UNAVAILABLE);
        }
        let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query: HashMap<_, _> = query.collect();
        let path = head.uri.path().split_once("/v1/").unwrap().1;
        let mut segments = path.trim_start_matches("namespaces/default/").split('/');
        let resource = segments.next().unwrap();
        if self.lock().api.forbidden_resource == Some(resource) {
            return error_response(StatusCode::FORBIDDEN);
        }
        let object = match (head.method.as_str(), segments.next()) {
            ("GET", None) => {
                let name = query
                    .get("fieldSelector")
                    .and_then(|fields| fields.strip_prefix("metadata.name="));
                let selector = Selector {
                    resource: resource.to_owned(),
                    name: name.map(str::to_owned),
                };
                if query.contains_key("watch") {
                    return self
                        .lock()
                        .api
                        .watch(selector, query["resourceVersion"].parse().unwrap());
                }
                Some(self.lock().api.list(&selector))
            }
            ("GET", Some(name)) => self.lock().api.get(resource, name).cloned(),
            ("POST", _) if resource == "events" => Some(self.lock().api.add_event(body)),
            ("POST" | "PUT", _) => Some(self.lock().api.put(resource, body)),
            ("PATCH", Some(name)) => self.patch(resource, name, &body),
            ("DELETE", Some(name)) => {
                self.check_invariant(|world| {
                    invariants::deletion(world, body["preconditions"]["uid"].as_str().unwrap())
                });
                let api = &mut self.lock().api;
                if api.deletes_to_fail > 0 {
                    api.deletes_to_fail -= 1;
                    let mut object = api.get(resource, name).unwrap().clone();
                    object["metadata"]["deletionGracePeriodSeconds"] = 0.into();
                    api.put(resource, object);
                    return error_response(StatusCode::INTERNAL_SERVER_ERROR);
                }
                api.remove(resource, name)
            }
            _ => panic!("no such request: {} {}", head.method, head.uri),
        };
        object.map_or_else(
            || error_response(StatusCode::NOT_FOUND),
            |object| json_response(&object),
        )
    }

    fn patch(&self, resource: &str, name: &str, patch: &Value) -> Option<Value> {
        let mut object = self.lock().api.get(resource, name)?.clone();
        merge(&mut object, patch);
        if resource == "pods" {
            let pod = component::decode::object(&object.to_string()).unwrap();
            self.check_invariant(|world| invariants::status(world, &pod));
        }
        Some(self.lock().api.put(resource, object))
    }
}
