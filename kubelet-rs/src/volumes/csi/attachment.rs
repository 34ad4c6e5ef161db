//! Waits until the attach/detach controller has attached a volume to this node.

use std::time::Duration;

use component::Api;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::{CSIDriverSpec, VolumeAttachment};

use super::driver::Driver;
use super::protocol::StringMap;
use super::volume_data::VolumeData;
use super::volume_limit;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::VolumeTask;

/// After this long the pod gets an event, and the wait starts again.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for a pod that may then be rejected. As upstream's, it leaves time for another volume to be detached.
const REJECTION_TIMEOUT: Duration = Duration::from_secs(123);

/// Returns the publish context, which the driver's controller passes to its node service.
///
/// The controller removes a volume from `volumesAttached` before it detaches it, and never detaches one that is in
/// `volumesInUse`. So a volume that the Node lists in both stays attached.
pub(super) async fn wait(
    task: &VolumeTask,
    volume: &VolumeData,
    driver: &Driver,
    driver_spec: &CSIDriverSpec,
) -> Result<StringMap, Error> {
    let name = volume.unique_name();
    let id = &volume.attachment_id;
    let read_attachment = || {
        let get = |client| async { Api::<VolumeAttachment>::all(client).get(id).await };
        task.request(format!("read VolumeAttachment {id}"), get)
    };
    let may_reject = volume_limit::update_period(&task.context, driver_spec).is_some();
    let timeout = if may_reject {
        REJECTION_TIMEOUT
    } else {
        ATTACH_TIMEOUT
    };
    let listed = tokio::time::timeout(timeout, listed_as_attached(task, &name));
    let Ok(listed) = task.unless_stopped(listed).await? else {
        if may_reject {
            let attachment = read_attachment().await?;
            task.unless_stopped(volume_limit::reject_pod_if_exhausted(
                task, driver, attachment,
            ))
            .await?;
        }
        failed_precondition!("{name} is not attached to this node yet")
    };
    listed?;
    let attachment = read_attachment().await?;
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
