//! Publishes this node's CSI drivers: in the CSINode, and in the Node's topology labels and node ID annotation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use component::Api;
use component::api::status_code;
use futures::future::OptionFuture;
use http::StatusCode;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver, VolumeNodeResources};
use kube::{Client, Resource, ResourceExt};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::driver::Drivers;
use super::protocol::{NodeGetInfoResponse, StringMap};
use crate::events::EventType;
use crate::retry::Retry;
use crate::sources::objects::WatchedObject;
use crate::spec::api_values::EventReason;
use crate::volumes::context::Context;
use crate::volumes::error::Error;
use crate::volumes::migration::{MIGRATED_PLUGINS, MIGRATED_PLUGINS_ANNOTATION};
use crate::volumes::task::changed;

const NODE_ID_ANNOTATION: &str = "csi.volume.kubernetes.io/nodeid";
/// How long after the kubelet's start a driver stays in the CSINode without having registered again.
const STARTUP_GRACE_PERIOD: Duration = Duration::from_secs(10);

type InfoByDriver = BTreeMap<String, NodeGetInfoResponse>;

pub(crate) async fn keep_updated(context: Arc<Context>, drivers: Drivers) {
    let mut drivers = drivers.subscribe();
    let grace_ends = Instant::now() + STARTUP_GRACE_PERIOD;
    let mut retry = Retry::new();
    let mut node = None;
    loop {
        let client = context.connection.client().await;
        let infos: InfoByDriver = drivers
            .borrow_and_update()
            .iter()
            .map(|driver| (driver.name.clone(), driver.info()))
            .collect();
        let is_past_grace_period = Instant::now() >= grace_ends;
        // Watch the Node only while there are drivers.
        node = (!infos.is_empty())
            .then(|| node.unwrap_or_else(|| context.objects.node(&context.node_name)));
        match update(&context, client, infos, is_past_grace_period).await {
            Ok(uid) => {
                tokio::select! {
                    () = changed(&mut drivers) => {}
                    () = sleep_until(grace_ends), if !is_past_grace_period => {}
                    Some(()) = OptionFuture::from(node.as_mut().map(|node| node_replaced(node, uid))) => {}
                }
                retry = Retry::new();
            }
            Err(cause) => {
                // At first the Node may not be registered yet.
                let error = Error::api("update the CSINode".to_owned(), cause);
                if is_past_grace_period && let Some(message) = retry.message_to_report(&error) {
                    tracing::warn!("{message}");
                }
                retry.back_off().await;
            }
        }
    }
}

/// Resolves when the Node has been deleted and registered again, which loses its labels and its CSINode.
async fn node_replaced(node: &mut WatchedObject<Node>, uid: Option<String>) {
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
async fn update(
    context: &Context,
    client: Client,
    mut infos: InfoByDriver,
    is_past_grace_period: bool,
) -> kube::Result<Option<String>> {
    let name = &context.node_name;
    let nodes = Api::<Node>::all(client.clone());
    let csi_nodes = Api::<CSINode>::all(client);
    let node = nodes.get(name).await?;
    let mut labels = node.labels().clone();
    infos.retain(|driver, info| {
        let conflict = topology(info)
            .find(|&(key, value)| labels.get(key).is_some_and(|present| present != value));
        match conflict {
            Some((key, value)) => {
                let message = format!(
                    "CSI driver {driver} reports {key}={value}, but the node's label says otherwise"
                );
                context.recorder.node_event(
                    EventType::Warning,
                    EventReason::CSITopologyConflict,
                    message,
                );
            }
            None => labels.extend(topology(info).map(|(key, value)| (key.clone(), value.clone()))),
        }
        conflict.is_none()
    });

    let mut csi_node = csi_nodes.get_opt(name).await?.unwrap_or_default();
    let wanted = driver_entries(&csi_node.spec.drivers, &infos, is_past_grace_period);
    let ids: StringMap = wanted
        .iter()
        .map(|entry| (entry.name.clone(), entry.node_id.clone()))
        .collect();
    let ids = (!ids.is_empty()).then(|| json!(ids).to_string());
    // Provisioners expect the labels to be there once the CSINode names their keys.
    if labels != *node.labels() || ids.as_ref() != node.annotations().get(NODE_ID_ANNOTATION) {
        let labels: BTreeMap<_, _> = infos.values().flat_map(topology).collect();
        let patch =
            json!({"metadata": {"labels": labels, "annotations": {NODE_ID_ANNOTATION: ids}}});
        nodes.patch(name, &patch).await?;
    }

    if csi_node
        .spec
        .drivers
        .iter()
        .any(|old| wanted.iter().any(|new| new.name == old.name && new != old))
    {
        csi_node = change_entries(&csi_nodes, csi_node, &wanted).await?;
    }
    let is_owned = csi_node
        .owner_references()
        .iter()
        .any(|owner| Some(&owner.uid) == node.metadata.uid.as_ref());
    let migrated = MIGRATED_PLUGINS.join(",");
    let is_annotated = csi_node.annotations().get(MIGRATED_PLUGINS_ANNOTATION) == Some(&migrated);
    if csi_node.spec.drivers != wanted || !is_owned || !is_annotated {
        let annotations = csi_node.annotations_mut();
        annotations.insert(MIGRATED_PLUGINS_ANNOTATION.to_owned(), migrated);
        csi_node.spec.drivers = wanted;
        csi_node.metadata.owner_references = Some(node.owner_ref(&()).into_iter().collect());
        match csi_node.metadata.name.replace(name.clone()) {
            Some(_) => csi_nodes.replace(name, &csi_node).await?,
            None => csi_nodes.create(&csi_node).await?,
        };
    }
    Ok(node.metadata.uid)
}

/// An API server may let an entry's volume limit change. All else is immutable, so such an entry is removed, and the
/// caller adds it again. Meanwhile the scheduler sees no limit, which is why that comes second.
async fn change_entries(
    api: &Api<CSINode>,
    mut csi_node: CSINode,
    wanted: &[CSINodeDriver],
) -> kube::Result<CSINode> {
    let name = csi_node.name_any();
    let mut listed = std::mem::replace(&mut csi_node.spec.drivers, wanted.to_vec());
    match api.replace(&name, &csi_node).await {
        Err(error) if status_code(&error) == Some(StatusCode::UNPROCESSABLE_ENTITY.as_u16()) => {}
        outcome => return outcome,
    }
    listed.retain(|old| wanted.contains(old));
    csi_node.spec.drivers = listed;
    api.replace(&name, &csi_node).await
}

fn topology(info: &NodeGetInfoResponse) -> impl Iterator<Item = (&String, &String)> {
    info.accessible_topology
        .iter()
        .flat_map(|topology| &topology.segments)
}

/// During the grace period, drivers that are listed but have not registered yet are kept.
fn driver_entries(
    listed: &[CSINodeDriver],
    infos: &InfoByDriver,
    is_past_grace_period: bool,
) -> Vec<CSINodeDriver> {
    let kept = listed
        .iter()
        .filter(|entry| !is_past_grace_period && !infos.contains_key(&entry.name))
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
    let mut driver_entries: Vec<_> = kept.chain(registered).collect();
    driver_entries.sort_by(|one, other| one.name.cmp(&other.name));
    driver_entries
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
            NodeGetInfoResponse {
                max_volumes_per_node: i64::MAX,
                ..NodeGetInfoResponse::default()
            },
        )]
        .into();
        let names = |is_past_grace_period| {
            driver_entries(&listed, &infos, is_past_grace_period)
                .into_iter()
                .map(|entry| entry.name)
                .collect::<Vec<_>>()
        };
        assert_eq!(names(false), ["new", "old"]);
        assert_eq!(names(true), ["new"]);
        assert_eq!(
            driver_entries(&[], &infos, true)[0]
                .allocatable
                .as_ref()
                .unwrap()
                .count,
            Some(i32::MAX)
        );
    }
}
