//! The lab's API server, as its administrator. Kinds are named as in manifests; cluster-wide ones ignore the namespace.

use std::collections::HashMap;
use std::sync::LazyLock;

use kube::Client;
use kube::api::{Api, DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use kube::discovery::{ApiResource, Discovery, Scope};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::wait::prerequisite;
use crate::{View, lab};

/// Runs asynchronous code, such as calls on [`client`], in the lab's network.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .expect("a runtime")
    });
    lab::enter();
    RUNTIME.block_on(future)
}

/// Call it outside [`block_on`].
pub fn client() -> Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        block_on(async {
            let file =
                Kubeconfig::read_from(lab::setting("KUBECONFIG")).expect("the lab's kubeconfig");
            let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                .await
                .expect("a valid kubeconfig");
            config.proxy_url = None;
            Client::try_from(config).expect("a client")
        })
    });
    CLIENT.clone()
}

fn discover() -> HashMap<String, (ApiResource, Scope)> {
    // A group that another test has just defined is listed before it is served.
    let discovery = prerequisite("the API's kinds", || {
        block_on(Discovery::new(client()).exclude(&["events.k8s.io"]).run())
            .inspect_err(|error| eprintln!("cannot discover the API: {error}"))
            .ok()
    });
    let resources = discovery
        .groups()
        .flat_map(|group| group.recommended_resources());
    resources
        .map(|(resource, abilities)| (resource.kind.clone(), (resource, abilities.scope)))
        .collect()
}

/// An empty namespace means all of them.
pub(crate) fn endpoint(kind: &str, namespace: &str) -> Api<DynamicObject> {
    static KINDS: LazyLock<HashMap<String, (ApiResource, Scope)>> = LazyLock::new(discover);
    match KINDS
        .get(kind)
        .unwrap_or_else(|| panic!("the API has no kind {kind:?}"))
    {
        (resource, Scope::Namespaced) if !namespace.is_empty() => {
            Api::namespaced_with(client(), namespace, resource)
        }
        (resource, _) => Api::all_with(client(), resource),
    }
}

#[track_caller]
fn answer<T>(verb: &str, kind: &str, name: &str, call: impl Future<Output = kube::Result<T>>) -> T {
    match block_on(call) {
        Ok(answer) => answer,
        Err(error) => panic!("cannot {verb} {kind} {name}: {error}"),
    }
}

/// The object, or null if there is none.
#[track_caller]
pub fn get(kind: &str, namespace: &str, name: &str) -> Value {
    json!(answer(
        "get",
        kind,
        name,
        endpoint(kind, namespace).get_opt(name)
    ))
}

/// A page that is not an object, such as `/metrics`.
#[track_caller]
pub fn page(path: &str) -> String {
    let request = http::Request::get(path)
        .body(Vec::new())
        .expect("a valid path");
    answer("get", "the page", path, client().request_text(request))
}

/// The objects that match a label selector, which may be empty.
#[track_caller]
pub fn list(kind: &str, namespace: &str, labels: &str) -> Vec<Value> {
    let objects = answer(
        "list",
        kind,
        labels,
        endpoint(kind, namespace).list(&ListParams::default().labels(labels)),
    );
    objects.iter().map(|object| json!(object)).collect()
}

/// An object's resource version, or for one that is absent the lowest that it can get.
/// One request tells both, since the object may appear between two.
#[track_caller]
pub(crate) fn present_version(kind: &str, namespace: &str, name: &str) -> u64 {
    let only_this = ListParams::default().fields(&format!("metadata.name={name}"));
    let list = answer(
        "list",
        kind,
        name,
        endpoint(kind, namespace).list(&only_this),
    );
    let number = |version: &Option<String>| -> u64 {
        let number = version.as_deref().and_then(|text| text.parse().ok());
        number.expect("a resource version")
    };
    match list.items.first() {
        Some(object) => number(&object.metadata.resource_version),
        None => number(&list.metadata.resource_version) + 1,
    }
}

/// Creates or updates an object. Its own namespace, if it has one, comes before the given one.
#[track_caller]
pub fn apply(namespace: &str, object: &Value) -> Value {
    if object.to_string().contains(crate::SERVER) {
        lab::push_server();
    }
    let kind = object["kind"].text();
    let name = object.name();
    let endpoint = endpoint(
        kind,
        object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(namespace),
    );
    json!(answer(
        "apply",
        kind,
        name,
        endpoint.patch(
            name,
            &PatchParams::apply("test").force(),
            &Patch::Apply(object)
        )
    ))
}

/// A strategic merge patch, as `kubectl patch` sends. The name may end in a subresource, as in `web/status`.
#[track_caller]
pub fn patch(kind: &str, namespace: &str, name: &str, change: &Value) -> Value {
    let endpoint = endpoint(kind, namespace);
    let params = PatchParams::default();
    let change = Patch::Strategic(change);
    json!(match name.split_once('/') {
        Some((object, part)) => answer(
            "patch",
            kind,
            name,
            endpoint.patch_subresource(part, object, &params, &change)
        ),
        None => answer("patch", kind, name, endpoint.patch(name, &params, &change)),
    })
}

/// Asks for deletion, and does not wait for it. An object that has gone already is no error.
#[track_caller]
pub fn delete(kind: &str, namespace: &str, name: &str, grace_seconds: Option<u32>) {
    let params = DeleteParams {
        grace_period_seconds: grace_seconds,
        ..DeleteParams::background()
    };
    answer(
        "delete",
        kind,
        name,
        endpoint(kind, namespace).delete_opt(name, &params),
    );
}
