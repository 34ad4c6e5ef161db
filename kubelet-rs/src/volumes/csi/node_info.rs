//! Tells the cluster which drivers this node has: the `CSINode`, topology labels, and the Node's annotation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use component::Api;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver, VolumeNodeResources};
use kube::{Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::Drivers;
use super::protocol::{Map, NodeInfo};
use crate::events::Severity;
use crate::sources::objects::Watched;
use crate::volumes::job::changed;
use crate::volumes::retry::Retry;
use crate::volumes::{Context, Error};

const ID_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";
/// How long after our start a driver that has not registered again stays listed.
const START_GRACE: Duration = Duration::from_secs(10);

type Infos = BTreeMap<String, NodeInfo>;

pub(super) async fn publish(context: Arc<Context>, drivers: Drivers) {
    let (mut drivers, grace_ends) = (drivers.subscribe(), Instant::now() + START_GRACE);
    let (mut retry, mut node) = (Retry::new(), None);
    loop {
        let client = context.connection.client().await;
        let infos: Infos = drivers
            .borrow_and_update()
            .iter()
            .map(|each| (each.name.clone(), each.info.clone()))
            .collect();
        let is_complete = Instant::now() >= grace_ends;
        // A node with no driver has no use for a second watch on itself.
        node = (!infos.is_empty())
            .then(|| node.unwrap_or_else(|| context.objects.node(&context.node_name)));
        match write(&context, client, infos, is_complete).await {
            Ok(uid) => {
                tokio::select! {
                    () = changed(&mut drivers) => {}
                    () = sleep_until(grace_ends), if !is_complete => {}
                    Some(()) = OptionFuture::from(node.as_mut().map(|node| replaced(node, uid))) => {}
                }
                retry = Retry::new();
            }
            Err(cause) => {
                // At first the Node may not be registered yet.
                let error = Error::api("update the CSINode".to_owned(), cause);
                if let Some(message) = is_complete.then(|| retry.news(&error)).flatten() {
                    tracing::warn!("{message}");
                }
                retry.pause().await;
            }
        }
    }
}

/// A Node that was deleted and registered again has lost its labels and its CSINode.
async fn replaced(node: &mut Watched<Node>, uid: Option<String>) {
    loop {
        node.changed().await;
        if node
            .get()
            .await
            .is_ok_and(|node| node.is_some_and(|node| node.metadata.uid != uid))
        {
            return;
        }
    }
}

/// Returns the UID of the Node.
async fn write(
    context: &Context,
    client: Client,
    mut infos: Infos,
    is_complete: bool,
) -> kube::Result<Option<String>> {
    let (name, nodes, csi_nodes) = (
        &context.node_name,
        Api::<Node>::all(client.clone()),
        Api::<CSINode>::all(client),
    );
    let node = nodes.get(name).await?;
    let mut labels = node.labels().clone();
    infos.retain(|driver, info| {
        let clash = topology(info)
            .find(|&(key, value)| labels.get(key).is_some_and(|present| present != value));
        match clash {
            Some((key, value)) => {
                let message = format!(
                    "CSI driver {driver} reports {key}={value}, but the node's label says otherwise"
                );
                context
                    .recorder
                    .node(Severity::Warning, "CSITopologyConflict", message);
            }
            None => labels.extend(topology(info).map(|(key, value)| (key.clone(), value.clone()))),
        }
        clash.is_none()
    });

    let mut csi_node = csi_nodes.get_opt(name).await?.unwrap_or_default();
    let wanted = entries(&csi_node.spec.drivers, &infos, is_complete);
    let ids: Map = wanted
        .iter()
        .map(|entry| (entry.name.clone(), entry.node_id.clone()))
        .collect();
    let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
    // Provisioners expect the labels to be there once the CSINode names their keys.
    if labels != *node.labels() || ids.as_ref() != node.annotations().get(ID_ANNOTATION) {
        let labels: BTreeMap<_, _> = infos.values().flat_map(topology).collect();
        let patch = json!({"metadata": {"labels": labels, "annotations": {ID_ANNOTATION: ids}}});
        nodes.patch(name, &patch).await?;
    }

    // An entry cannot be changed, only removed and added again.
    if csi_node
        .spec
        .drivers
        .iter()
        .any(|old| wanted.iter().any(|new| new.name == old.name && new != old))
    {
        csi_node.spec.drivers.retain(|old| wanted.contains(old));
        csi_node = csi_nodes.replace(name, &csi_node).await?;
    }
    let is_owned = csi_node
        .owner_references()
        .iter()
        .any(|owner| Some(&owner.uid) == node.metadata.uid.as_ref());
    if csi_node.spec.drivers != wanted || !is_owned {
        csi_node.spec.drivers = wanted;
        csi_node.metadata.owner_references = Some(node.owner_ref(&()).into_iter().collect());
        match csi_node.metadata.name.replace(name.clone()) {
            Some(_) => csi_nodes.replace(name, &csi_node).await?,
            None => csi_nodes.create(&csi_node).await?,
        };
    }
    Ok(node.metadata.uid)
}

fn topology(info: &NodeInfo) -> impl Iterator<Item = (&String, &String)> {
    info.accessible_topology
        .iter()
        .flat_map(|topology| &topology.segments)
}

/// Until all drivers have had time to register, those that are listed stay.
fn entries(listed: &[CSINodeDriver], infos: &Infos, is_complete: bool) -> Vec<CSINodeDriver> {
    let kept = listed
        .iter()
        .filter(|entry| !is_complete && !infos.contains_key(&entry.name))
        .cloned();
    let registered = infos.iter().map(|(name, info)| CSINodeDriver {
        name: name.clone(),
        node_id: info.node_id.clone(),
        topology_keys: Some(topology(info).map(|(key, _)| key.clone()).collect())
            .filter(|keys: &Vec<_>| !keys.is_empty()),
        allocatable: (info.max_volumes_per_node > 0).then(|| VolumeNodeResources {
            count: Some(info.max_volumes_per_node.try_into().unwrap_or(i32::MAX)),
        }),
    });
    let mut entries: Vec<_> = kept.chain(registered).collect();
    entries.sort_by(|one, other| one.name.cmp(&other.name));
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_driver_is_dropped_only_once_it_had_time_to_register() {
        let listed = [CSINodeDriver {
            name: "old".into(),
            ..CSINodeDriver::default()
        }];
        let infos = [(
            "new".to_owned(),
            NodeInfo {
                max_volumes_per_node: i64::MAX,
                ..NodeInfo::default()
            },
        )]
        .into();
        let names = |is_complete| {
            entries(&listed, &infos, is_complete)
                .into_iter()
                .map(|entry| entry.name)
                .collect::<Vec<_>>()
        };
        assert_eq!(names(false), ["new", "old"]);
        assert_eq!(names(true), ["new"]);
        assert_eq!(
            entries(&[], &infos, true)[0]
                .allocatable
                .as_ref()
                .unwrap()
                .count,
            Some(i32::MAX)
        );
    }
}
