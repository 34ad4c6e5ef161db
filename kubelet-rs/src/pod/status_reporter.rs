//! Sends one pod's status to the API server, like upstream's status manager. It patches only what differs from the
//! latest status, and retries until that is stored.

use std::sync::Arc;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, ClientHandle};
use http::StatusCode;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::context::PodContext;
use super::status;
use crate::ids::PodUid;
use crate::panic_recovery;
use crate::sources::api::force_delete_pod;
use crate::spec::PodExt;

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

#[derive(Clone)]
pub(super) struct StatusUpdate {
    /// The object in the API as last seen: the pod itself, or a static pod's mirror pod.
    pub(super) api_object: Arc<Pod>,
    /// The pod with the status that it should have.
    pub(super) desired: Arc<Pod>,
    /// Delete the object once it has that status.
    pub(super) then_delete: bool,
}

/// Dropping it aborts its task.
pub(super) struct StatusReporter {
    updates: watch::Sender<Option<StatusUpdate>>,
    _task: AbortOnDropHandle<()>,
}

impl StatusReporter {
    pub(super) fn spawn(context: &PodContext, pod: &Pod) -> Self {
        let (updates, receiver) = watch::channel(None);
        let connection = context.connection.clone();
        let report = async move {
            panic_recovery::restart_on_panic(|| send_updates(connection.clone(), receiver.clone()))
                .await;
        };
        let task = context
            .tasks
            .spawn_finite("pod-status", report.instrument(pod.span()));
        Self {
            updates,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// Takes `None` while the pod has no object in the API.
    pub(super) fn send(&self, update: Option<StatusUpdate>) {
        self.updates.send_replace(update);
    }
}

async fn send_updates(
    connection: ClientHandle,
    mut updates: watch::Receiver<Option<StatusUpdate>>,
) {
    let mut writer = StatusWriter {
        connection,
        last_patch: None,
        deleted_uid: None,
    };
    let mut backoff = RETRY_BACKOFF;
    loop {
        let update = updates.borrow_and_update().clone();
        let outcome = match update {
            Some(update) => Box::pin(writer.write(&update)).await,
            None => Ok(()),
        };
        // Not found means that the object is gone or was replaced. The watch will report that, so there is no retry.
        if let Err(error) = outcome
            && status_code(&error) != Some(StatusCode::NOT_FOUND.as_u16())
        {
            tracing::warn!(error = %Causes(&error), "cannot report a pod's status");
            backoff.wait().await;
            continue;
        }
        if updates.changed().await.is_err() {
            return;
        }
        backoff.reset();
    }
}

struct StatusWriter {
    connection: ClientHandle,
    last_patch: Option<SentPatch>,
    /// The UID of the object that a DELETE has succeeded on. A finalizer may still keep it in the API.
    deleted_uid: Option<PodUid>,
}

struct SentPatch {
    /// The API server's response, which is newer than the watch for a moment.
    response: Arc<Pod>,
    /// The pod with the status that the patch was made for.
    desired: Arc<Pod>,
}

impl StatusWriter {
    async fn write(&mut self, update: &StatusUpdate) -> kube::Result<()> {
        let StatusUpdate {
            api_object,
            desired,
            then_delete,
        } = update;
        let api =
            Api::<Pod>::namespaced(self.connection.client().await, api_object.pod_namespace());
        self.last_patch.take_if(|patch| patch.is_obsolete(update));
        let last_patch = self.last_patch.as_ref();
        let base = last_patch.map_or(api_object, |patch| &patch.response);
        // The API server may normalize a status, so comparing only with its copy could repeat the patch forever.
        let was_sent = last_patch.is_some_and(|patch| patch.desired.status == desired.status);
        if !was_sent
            && let Some(patch) =
                status::patch(&base.pod_uid(), base.pod_status(), desired.pod_status())
        {
            let response = api.patch_status(api_object.pod_name(), &patch).await?;
            let metadata = ObjectMeta {
                managed_fields: None,
                ..response.metadata
            };
            self.last_patch = Some(SentPatch {
                response: Arc::new(Pod {
                    metadata,
                    status: response.status,
                    spec: None,
                }),
                desired: desired.clone(),
            });
        }
        if *then_delete && self.deleted_uid != Some(api_object.pod_uid()) {
            force_delete_pod(&api, api_object).await?;
            self.deleted_uid = Some(api_object.pod_uid());
        }
        Ok(())
    }
}

impl SentPatch {
    /// Whether the watch shows another object, a newer version, or this version with exactly the desired status.
    fn is_obsolete(&self, update: &StatusUpdate) -> bool {
        let watched = &update.api_object;
        let patched_version = resource_version(&self.response);
        let watched_version = resource_version(watched);
        self.response.pod_uid() != watched.pod_uid()
            || patched_version < watched_version
            || (patched_version == watched_version && watched.status == update.desired.status)
    }
}

fn resource_version(pod: &Pod) -> Option<u128> {
    pod.metadata.resource_version.as_ref()?.parse().ok()
}
