//! Registers the node with the API server, and watches its Node object.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, ClientHandle, Tasks};
use futures::StreamExt;
use http::StatusCode;
use k8s_openapi::api::core::v1::{Node, NodeSpec, NodeStatus, Taint};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::json;
use tokio::sync::watch;

use crate::config::Config;
use crate::machine::architecture;

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
const PROVIDED_IP_ANNOTATION: &str = "alpha.kubernetes.io/provided-node-ip";
const CONTROLLER_ATTACH_ANNOTATION: &str = "volumes.kubernetes.io/controller-managed-attach-detach";
/// Lets people steer pods to the nodes that run kubelet-rs, or away from them.
pub(crate) const VERSION_LABEL: &str = "kubelet-rs/version";
pub(crate) const VERSION_LABEL_VALUE: &str = env!("CARGO_PKG_VERSION");
const TOPOLOGY_LABELS: [&str; 6] = [
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "node.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "beta.kubernetes.io/instance-type",
];

/// The value is None while the Node does not exist or has not been read yet.
pub(crate) fn watch_node(
    tasks: &Tasks,
    connection: ClientHandle,
    name: &str,
) -> watch::Receiver<Option<Arc<Node>>> {
    let (sender, receiver) = watch::channel(None);
    let mut versions = component::watch::named::<Node>(connection, None, name);
    tasks.spawn("node-watch", async move {
        while let Some(version) = versions.next().await {
            let Ok(node) = version else { continue };
            sender.send_replace(node.map(|mut node| {
                node.metadata.managed_fields = None;
                Arc::new(node)
            }));
        }
    });
    receiver
}

/// Waits until there is a Node. None if its watch has ended.
pub(super) async fn wait_for_node(
    node: &mut watch::Receiver<Option<Arc<Node>>>,
) -> Option<Arc<Node>> {
    node.wait_for(Option::is_some).await.ok()?.clone()
}

/// The Node to register, without a status, as upstream's `initialNode`.
pub(crate) fn initial_node(config: &Config) -> Node {
    let mut labels = config.node_labels.clone();
    for (key, value) in default_labels(config) {
        labels.entry(key).or_insert(value);
    }
    let mut taints = config.register_with_taints.clone();
    if config.external_cloud_provider {
        let key = "node.cloudprovider.kubernetes.io/uninitialized".to_owned();
        taints.push(Taint {
            key,
            value: Some("true".to_owned()),
            effect: "NoSchedule".to_owned(),
            time_added: None,
        });
    }
    Node {
        metadata: ObjectMeta {
            name: Some(config.node_name.clone()),
            labels: Some(labels),
            annotations: Some(annotations(config).collect()),
            ..Default::default()
        },
        spec: Some(NodeSpec {
            taints: Some(taints),
            provider_id: config.provider_id.clone(),
            ..Default::default()
        }),
        status: None,
    }
}

pub(super) async fn register(
    connection: &ClientHandle,
    config: &Config,
    status: impl Fn() -> NodeStatus,
) {
    let mut backoff = RETRY_BACKOFF;
    let mut last_error = String::new();
    loop {
        let api = Api::<Node>::all(connection.client().await);
        let Err(error) = create_or_update(&api, config, status()).await else {
            break;
        };
        let error = Causes(&error).to_string();
        if error != last_error {
            tracing::warn!(error, "cannot register the node; retrying");
            last_error = error;
        }
        backoff.wait().await;
    }
    tracing::info!(node = config.node_name, "registered the node");
}

/// On an existing Node this updates only the default and topology labels, as upstream's `updateDefaultLabels`.
/// Other labels and taints from flags apply to a new Node only, because an operator may have changed them since.
async fn create_or_update(
    api: &Api<Node>,
    config: &Config,
    status: NodeStatus,
) -> kube::Result<()> {
    let node = Node {
        status: Some(status),
        ..initial_node(config)
    };
    match api.create(&node).await {
        Ok(_) => return Ok(()),
        Err(error) if status_code(&error) == Some(StatusCode::CONFLICT.as_u16()) => {}
        // A kubelet may be forbidden to create Nodes. That is fine if someone else has created this one.
        Err(error) if status_code(&error) == Some(StatusCode::FORBIDDEN.as_u16()) => {
            if api.get(&config.node_name).await.is_err() {
                return Err(error);
            }
        }
        Err(error) => return Err(error),
    }
    let is_reconciled = |key: &String| {
        TOPOLOGY_LABELS.contains(&key.as_str())
            || default_labels(config).any(|(default_key, _)| default_key == *key)
    };
    let reconciled = node.labels().iter().filter(|(key, _)| is_reconciled(key));
    let labels: BTreeMap<_, _> = reconciled
        .map(|(key, value)| (key, Some(value).filter(|value| !value.is_empty())))
        .collect();
    let mut patch = json!({"metadata": {"labels": labels, "annotations": node.annotations()}});
    for key in [PROVIDED_IP_ANNOTATION, CONTROLLER_ATTACH_ANNOTATION] {
        patch["metadata"]["annotations"][key] = json!(node.annotations().get(key));
    }
    api.patch(&config.node_name, &patch).await
}

/// Sets [`VERSION_LABEL`], or with `None` removes it.
pub(crate) async fn set_version_label(
    api: &Api<Node>,
    name: &str,
    version: Option<&str>,
) -> kube::Result<()> {
    let patch = json!({"metadata": {"labels": {VERSION_LABEL: version}}});
    api.patch(name, &patch).await
}

fn default_labels(config: &Config) -> impl Iterator<Item = (String, String)> {
    let platform = ["kubernetes.io", "beta.kubernetes.io"]
        .into_iter()
        .flat_map(|prefix| {
            [("os", "linux"), ("arch", architecture())]
                .map(|(name, value)| (format!("{prefix}/{name}"), value.to_owned()))
        });
    let others = [
        ("kubernetes.io/hostname", config.node_name.as_str()),
        (VERSION_LABEL, VERSION_LABEL_VALUE),
    ];
    platform.chain(others.map(|(key, value)| (key.to_owned(), value.to_owned())))
}

fn annotations(config: &Config) -> impl Iterator<Item = (String, String)> {
    let node_ips: Vec<_> = config
        .node_ips
        .iter()
        .filter(|ip| !ip.is_unspecified())
        .map(ToString::to_string)
        .collect();
    let provided_ips = (config.external_cloud_provider && !node_ips.is_empty())
        .then(|| (PROVIDED_IP_ANNOTATION.to_owned(), node_ips.join(",")));
    let managed = config
        .enable_controller_attach_detach
        .then(|| (CONTROLLER_ATTACH_ANNOTATION.to_owned(), "true".to_owned()));
    provided_ips.into_iter().chain(managed)
}
