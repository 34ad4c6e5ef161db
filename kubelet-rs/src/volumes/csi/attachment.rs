//! Waits until the attach controller has given a volume to this node.

use std::time::Duration;

use component::Api;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::VolumeAttachment;

use super::protocol::Map;
use super::record::Record;
use crate::volumes::error::{Error, unmet};
use crate::volumes::job::Job;

/// After this long the pod gets an event, and the wait starts again.
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns what the driver's controller has to tell its node service.
///
/// The order matters. The controller takes a volume off `volumesAttached` before it detaches it, and does not
/// detach one that is in `volumesInUse`. So one that is attached after it was reported in use stays attached.
pub(super) async fn wait(job: &Job, volume: &Record) -> Result<Map, Error> {
    let name = volume.ledger_name();
    match job
        .unless_stopped(tokio::time::timeout(
            PATIENCE,
            listed_as_attached(job, &name),
        ))
        .await?
    {
        Ok(listed) => listed?,
        Err(_) => unmet!("{name} is not attached to this node yet"),
    }
    let id = &volume.attachment;
    let get = |client| async { Api::<VolumeAttachment>::all(client).get(id).await };
    let attachment = job
        .request(format!("read VolumeAttachment {id}"), get)
        .await?;
    match attachment.status {
        _ if attachment.metadata.deletion_timestamp.is_some() => unmet!("{name} is being detached"),
        Some(status) if status.attached => Ok(status.attachment_metadata.unwrap_or_default()),
        _ => unmet!("VolumeAttachment {id} says that {name} is not attached"),
    }
}

/// A node may not watch VolumeAttachments, but it may watch itself.
async fn listed_as_attached(job: &Job, name: &str) -> Result<(), Error> {
    let is_listed = |node: &Node| {
        node.status.as_ref().is_some_and(|status| {
            let is_in_use = status
                .volumes_in_use
                .iter()
                .flatten()
                .any(|volume| volume == name);
            is_in_use
                && status
                    .volumes_attached
                    .iter()
                    .flatten()
                    .any(|volume| volume.name == name)
        })
    };
    let mut node = job.node.context.objects.node(&job.node.context.node_name);
    while !node.get().await?.is_some_and(|node| is_listed(&node)) {
        node.changed().await;
    }
    Ok(())
}
