//! Creates the Node object, or finds the one that is there, and watches it.

use std::sync::Arc;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, Connection, Tasks};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, NodeSpec, NodeStatus, Taint};
use kube::api::ObjectMeta;
use serde_json::json;
use tokio::sync::watch;

use crate::config::Config;
use crate::machine::architecture;

/// None while there is no such object, or it has not been read yet.
pub(crate) fn watch_object(
    tasks: &Tasks,
    connection: Connection,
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
pub(super) async fn existing(node: &mut watch::Receiver<Option<Arc<Node>>>) -> Option<Arc<Node>> {
    node.wait_for(Option::is_some).await.ok()?.clone()
}

/// The node as it registers, without a status.
pub(crate) fn initial_object(config: &Config) -> Node {
    let mut labels = config.node_labels.clone();
    for (key, value) in standard_labels(config) {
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
    connection: &Connection,
    config: &Config,
    status: impl Fn() -> NodeStatus,
) {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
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

/// Labels and taints from flags apply to a new Node only, as upstream has it: an operator may have changed them since.
async fn create_or_update(
    api: &Api<Node>,
    config: &Config,
    status: NodeStatus,
) -> kube::Result<()> {
    let node = Node {
        status: Some(status),
        ..initial_object(config)
    };
    match api.create(&node).await {
        Err(error) if status_code(&error) == Some(409) => {}
        outcome => return outcome.map(drop),
    }
    let given = |(key, value): (String, String)| {
        (
            key.clone(),
            json!(config.node_labels.get(&key).unwrap_or(&value)),
        )
    };
    let labels: serde_json::Map<_, _> = standard_labels(config).map(given).collect();
    let patch = json!({"metadata": {"labels": labels, "annotations": node.metadata.annotations}});
    api.patch(&config.node_name, &patch).await
}

fn standard_labels(config: &Config) -> impl Iterator<Item = (String, String)> {
    let platform = ["kubernetes.io", "beta.kubernetes.io"]
        .into_iter()
        .flat_map(|prefix| {
            [("os", "linux"), ("arch", architecture())]
                .map(|(name, value)| (format!("{prefix}/{name}"), value.to_owned()))
        });
    platform.chain([(
        "kubernetes.io/hostname".to_owned(),
        config.node_name.clone(),
    )])
}

fn annotations(config: &Config) -> impl Iterator<Item = (String, String)> {
    let given: Vec<_> = config
        .node_ips
        .iter()
        .filter(|ip| !ip.is_unspecified())
        .map(ToString::to_string)
        .collect();
    let for_cloud = (config.external_cloud_provider && !given.is_empty()).then(|| {
        (
            "alpha.kubernetes.io/provided-node-ip".to_owned(),
            given.join(","),
        )
    });
    for_cloud.into_iter().chain([(
        "volumes.kubernetes.io/controller-managed-attach-detach".to_owned(),
        "true".to_owned(),
    )])
}
