//! A blocking client of the lab's API server, with an administrator's rights. Kinds are named as in manifests.
//! Cluster-scoped kinds ignore the namespace.

use std::collections::HashMap;
use std::sync::LazyLock;

use kube::Client;
use kube::api::{Api, DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use kube::discovery::{ApiResource, Discovery, Scope};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};

use crate::wait::wait_for_prerequisite;
use crate::{ObjectExt, lab};

/// Runs asynchronous code, such as calls on [`client`], in the lab's network.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .expect("a runtime")
    });
    lab::enter_network();
    RUNTIME.block_on(future)
}

/// The shared client. Do not call this inside [`block_on`], since the first call blocks on the same runtime.
pub fn client() -> Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| {
        block_on(async {
            let file =
                Kubeconfig::read_from(lab::env_value("KUBECONFIG")).expect("the lab's kubeconfig");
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
    // Discovery fails while another test's new CRD group is listed but not yet served, so retry.
    let discovery = wait_for_prerequisite("the API's kinds", || {
        block_on(Discovery::new(client()).exclude(&["events.k8s.io"]).run())
            .inspect_err(|error| eprintln!("cannot discover the API: {error}"))
            .ok()
    });
    let resources = discovery
        .groups()
        .flat_map(|group| group.resources_by_stability());
    resources
        .map(|(resource, capabilities)| (resource.kind.clone(), (resource, capabilities.scope)))
        .collect()
}

/// An empty namespace means all of them.
pub(crate) fn dynamic_api(kind: &str, namespace: &str) -> Api<DynamicObject> {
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
fn call_or_panic<T>(
    verb: &str,
    kind: &str,
    name: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> T {
    match block_on(call) {
        Ok(response) => response,
        Err(error) => panic!("cannot {verb} {kind} {name}: {error}"),
    }
}

/// The object, or null if there is none.
#[track_caller]
pub fn get(kind: &str, namespace: &str, name: &str) -> Value {
    json!(call_or_panic(
        "get",
        kind,
        name,
        dynamic_api(kind, namespace).get_opt(name)
    ))
}

/// Fetches a path such as `/metrics`, as `kubectl get --raw` does.
#[track_caller]
pub fn get_raw(path: &str) -> String {
    let request = http::Request::get(path)
        .body(Vec::new())
        .expect("a valid path");
    call_or_panic("get", "the page", path, client().request_text(request))
}

/// The objects that match a label selector, which may be empty.
#[track_caller]
pub fn list(kind: &str, namespace: &str, labels: &str) -> Vec<Value> {
    let objects = call_or_panic(
        "list",
        kind,
        labels,
        dynamic_api(kind, namespace).list(&ListParams::default().labels(labels)),
    );
    objects.iter().map(|object| json!(object)).collect()
}

/// The object's resource version or, if it does not exist, the lowest version that it can get when created. One list
/// request answers both cases, since the object could appear between two requests.
#[track_caller]
pub(crate) fn current_resource_version(kind: &str, namespace: &str, name: &str) -> u64 {
    let only_this = ListParams::default().fields(&format!("metadata.name={name}"));
    let list = call_or_panic(
        "list",
        kind,
        name,
        dynamic_api(kind, namespace).list(&only_this),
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

/// Creates or updates an object by server-side apply. A namespace in the object overrides the given one.
#[track_caller]
pub fn apply(namespace: &str, object: &Value) -> Value {
    if object.to_string().contains(crate::TEST_SERVER_IMAGE) {
        lab::push_test_server();
    }
    let kind = object["kind"].text();
    let name = object.name();
    let dynamic_api = dynamic_api(
        kind,
        object["metadata"]["namespace"]
            .as_str()
            .unwrap_or(namespace),
    );
    json!(call_or_panic(
        "apply",
        kind,
        name,
        dynamic_api.patch(
            name,
            &PatchParams::apply("test").force(),
            &Patch::Apply(object)
        )
    ))
}

/// A strategic merge patch, as `kubectl patch` sends. The name may end in a subresource, as in `web/status`.
#[track_caller]
pub fn patch(kind: &str, namespace: &str, name: &str, change: &Value) -> Value {
    let dynamic_api = dynamic_api(kind, namespace);
    let params = PatchParams::default();
    let change = Patch::Strategic(change);
    json!(match name.split_once('/') {
        Some((object, subresource)) => call_or_panic(
            "patch",
            kind,
            name,
            dynamic_api.patch_subresource(subresource, object, &params, &change)
        ),
        None => call_or_panic(
            "patch",
            kind,
            name,
            dynamic_api.patch(name, &params, &change)
        ),
    })
}

/// Asks for deletion, and does not wait for it. An object that has gone already is no error.
#[track_caller]
pub fn delete(kind: &str, namespace: &str, name: &str, grace_seconds: Option<u32>) {
    let params = DeleteParams {
        grace_period_seconds: grace_seconds,
        ..DeleteParams::background()
    };
    call_or_panic(
        "delete",
        kind,
        name,
        dynamic_api(kind, namespace).delete_opt(name, &params),
    );
}
