//! Waits until the attach/detach controller has attached a volume to this node.

use std::time::Duration;

use component::Api;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::VolumeAttachment;

use super::protocol::StringMap;
use super::volume_data::VolumeData;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::VolumeTask;

/// After this long the pod gets an event, and the wait starts again.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the publish context, which the driver's controller passes to its node service.
///
/// The controller removes a volume from `volumesAttached` before it detaches it, and never detaches one that is in
/// `volumesInUse`. So a volume that the Node lists in both stays attached.
pub(super) async fn wait(task: &VolumeTask, volume: &VolumeData) -> Result<StringMap, Error> {
    let name = volume.unique_name();
    let listed = tokio::time::timeout(ATTACH_TIMEOUT, listed_as_attached(task, &name));
    match task.unless_stopped(listed).await? {
        Ok(listed) => listed?,
        Err(_) => failed_precondition!("{name} is not attached to this node yet"),
    }
    let id = &volume.attachment_id;
    let get = |client| async { Api::<VolumeAttachment>::all(client).get(id).await };
    let attachment = task
        .request(format!("read VolumeAttachment {id}"), get)
        .await?;
    match attachment.status {
        _ if attachment.metadata.deletion_timestamp.is_some() => {
            failed_precondition!("{name} is being detached")
        }
        Some(status) if status.attached => Ok(status.attachment_metadata.unwrap_or_default()),
        _ => failed_precondition!("VolumeAttachment {id} says that {name} is not attached"),
    }
}

/// Watches the Node, because a node is not authorized to watch VolumeAttachments.
async fn listed_as_attached(task: &VolumeTask, name: &str) -> Result<(), Error> {
    let is_listed = |node: &Node| {
        node.status.as_ref().is_some_and(|status| {
            let is_in_use = status
                .volumes_in_use
                .iter()
                .flatten()
                .any(|volume| volume == name);
            let is_attached = status
                .volumes_attached
                .iter()
                .flatten()
                .any(|volume| volume.name == name);
            is_in_use && is_attached
        })
    };
    let mut node = task.context.objects.node(&task.context.node_name);
    while !node.get().await?.is_some_and(|node| is_listed(&node)) {
        node.changed().await;
    }
    Ok(())
}
