//! Volume limits that change, for the `MutableCSINodeAllocatableCount` gate. A driver asks for this by giving its
//! CSIDriver a `nodeAllocatableUpdatePeriodSeconds`.

use std::sync::Arc;
use std::time::Duration;

use component::features::Gate;
use futures::future::{OptionFuture, join_all};
use k8s_openapi::api::storage::v1::{CSIDriverSpec, VolumeAttachment};
use tonic::Code;

use super::driver::{Driver, Drivers};
use crate::pod_store::{KillRequest, PodKillReason};
use crate::volumes::context::Context;
use crate::volumes::task::{VolumeTask, changed};

pub(super) fn update_period(context: &Context, spec: &CSIDriverSpec) -> Option<Duration> {
    let seconds = u64::try_from(spec.node_allocatable_update_period_seconds?).ok()?;
    let is_enabled = context
        .features
        .enabled(Gate::MutableCSINodeAllocatableCount);
    (is_enabled && seconds > 0).then(|| Duration::from_secs(seconds))
}

pub(crate) async fn refresh_periodically(context: Arc<Context>, drivers: Drivers) {
    let mut changes = drivers.subscribe();
    loop {
        let registered = changes.borrow_and_update().clone();
        let refresh = |driver| refresh_one(&context, &drivers, driver);
        tokio::select! {
            () = changed(&mut changes) => {}
            _ = join_all(registered.iter().map(refresh)), if !registered.is_empty() => {}
        }
    }
}

async fn refresh_one(context: &Context, drivers: &Drivers, driver: &Arc<Driver>) {
    let mut object = context.objects.csi_driver(&driver.name);
    loop {
        let current = object.get().await.ok().flatten();
        let period = current.and_then(|object| update_period(context, &object.spec));
        tokio::select! {
            Some(()) = OptionFuture::from(period.map(tokio::time::sleep)) => drivers.refresh_info(driver).await,
            () = object.changed() => {}
        }
    }
}

/// As upstream's `VerifyExhaustedResource`: if the node has no room for the attachment, this corrects the limit and
/// fails the pod, so that its controller makes one that is scheduled elsewhere.
pub(super) async fn reject_pod_if_exhausted(
    task: &VolumeTask,
    driver: &Driver,
    attachment: VolumeAttachment,
) {
    let error = attachment.status.and_then(|status| status.attach_error);
    let code = error.and_then(|error| error.error_code);
    if code != Some(Code::ResourceExhausted.into()) || task.has_started() {
        return;
    }
    task.drivers.refresh_info(driver).await;
    let request = KillRequest {
        reason: PodKillReason::VolumeAttachmentLimitExceeded,
        annotations: None,
        message: format!(
            "Pod was rejected: Node has reached its volume attachment limit, rejecting pod. unattached volumes=[{}]",
            task.name
        ),
        max_grace_seconds: None,
        is_disruption: false,
    };
    task.context.kill_requests.kill(&task.uid, request);
}
