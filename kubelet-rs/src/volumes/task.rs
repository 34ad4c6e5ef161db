//! The task that keeps one volume of one pod mounted, and the `Mounter` interface that each volume type implements.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use component::api::with_request_timeout;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::context::Context;
use super::csi::driver::Drivers;
use super::error::Error;
use super::layout::{PodPaths, plugin_name};
use super::persistent::shared::SharedVolumes;
use super::trust_bundle_watch::TrustBundleCache;
use crate::ids::PodUid;
use crate::metrics::record_storage_operation;
use crate::retry::Retry;
use crate::slow_warning::warn_while_slow;
use crate::spec::api_values::EventReason;
use crate::spec::{PodExt, container_statuses};

pub(super) trait Mounter: Send {
    /// Mounts the volume, adopts an existing mount, or updates it. The future is never dropped early, so it must wrap
    /// each wait that is safe to abandon in `VolumeTask::unless_stopped`.
    fn set_up(
        &mut self,
        task: &VolumeTask,
    ) -> impl Future<Output = Result<MountedVolume, Error>> + Send;

    /// Resolves when there is a reason to call `set_up` again. Cancel-safe.
    fn needs_update(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// A mount from before a restart of the kubelet, which containers can use even though `set_up` failed.
    fn existing_mount(&mut self) -> impl Future<Output = Option<MountedVolume>> + Send {
        std::future::ready(None)
    }

    /// Whether the volume is known to be a raw block volume. Events about those have different reasons.
    fn is_block(&self) -> bool {
        false
    }
}

/// A volume that containers can use.
#[derive(Clone, PartialEq)]
pub(super) struct MountedVolume {
    pub(super) path: PathBuf,
    /// The volume's name on disk. For a claim it is the PersistentVolume's.
    pub(super) name: String,
    pub(super) read_only: bool,
    pub(super) kind: MountKind,
    /// The group in the PersistentVolume's `pv.beta.kubernetes.io/gid` annotation.
    pub(super) supplemental_group: Option<i64>,
}

impl MountedVolume {
    pub(super) fn new(task: &VolumeTask, path: PathBuf, kind: MountKind) -> Self {
        Self {
            path,
            name: task.name.clone(),
            read_only: kind == MountKind::Projection,
            kind,
            supplemental_group: None,
        }
    }
}

/// Decides how a volume is passed to the runtime.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MountKind {
    /// Files that the kubelet wrote. Containers get them read-only.
    Projection,
    /// A file system that the runtime may relabel for SELinux.
    Managed,
    /// A path that others may use too, so it is never relabelled.
    Unmanaged,
    BlockDevice,
}

#[derive(Clone, PartialEq)]
pub(super) enum VolumeState {
    /// No container names the volume, so it is not mounted.
    Unused,
    /// Not mounted yet. Holds the last error, once one has been reported.
    Waiting(Option<String>),
    Ready(MountedVolume),
}

pub(super) struct VolumeTask {
    pub(super) context: Arc<Context>,
    pub(super) drivers: Drivers,
    pub(super) shared: SharedVolumes,
    pub(super) trust_bundles: TrustBundleCache,
    pub(super) pod: watch::Receiver<Arc<Pod>>,
    pub(super) uid: PodUid,
    pub(super) namespace: String,
    /// The volume's name in the pod's spec.
    pub(super) name: String,
    pub(super) paths: PodPaths,
    pub(super) stop: CancellationToken,
    pub(super) state: watch::Sender<VolumeState>,
}

impl VolumeTask {
    pub(super) fn pod(&self) -> Arc<Pod> {
        self.pod.borrow().clone()
    }

    /// Whether any container has been created, which implies that all volumes were completely set up once.
    pub(super) fn has_started(&self) -> bool {
        container_statuses(self.pod().pod_status()).any(|status| status.container_id.is_some())
    }

    /// Abandons `wait` with `Error::Stopped` when the pod stops.
    pub(super) async fn unless_stopped<T>(
        &self,
        wait: impl Future<Output = T>,
    ) -> Result<T, Error> {
        self.stop
            .run_until_cancelled(wait)
            .await
            .ok_or(Error::Stopped)
    }

    /// Makes one request to the API server. If it fails, the error reads "cannot `action`: ...".
    pub(super) async fn request<T, F>(
        &self,
        action: String,
        request: impl FnOnce(Client) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let response = async { request(self.context.connection.client().await).await };
        self.unless_stopped(with_request_timeout(response))
            .await?
            .map_err(|cause| Error::api(action, cause))
    }

    /// Keeps the volume set up until the pod stops.
    pub(super) async fn keep_mounted(&self, mut mounter: impl Mounter) {
        let mut pending_retry = None;
        while !self.stop.is_cancelled() {
            let mut retry = pending_retry.take().unwrap_or_else(Retry::new);
            // Boxed, so that a mounted volume does not hold the memory that mounting needs.
            match Box::pin(self.set_up_with_metrics(&mut mounter)).await {
                Ok(mounted) => {
                    self.record_mapped_event(&mounted);
                    self.set_state(VolumeState::Ready(mounted));
                }
                Err(Error::Stopped) => return,
                Err(error) => {
                    if let Some(message) = retry.message_to_report(&error) {
                        Box::pin(self.report_failure(&error, message, &mut mounter)).await;
                    }
                    pending_retry = Some(retry);
                }
            }
            tokio::select! {
                () = self.stop.cancelled() => {}
                () = mounter.needs_update() => {}
                Some(()) = OptionFuture::from(pending_retry.as_mut().map(Retry::back_off)) => {}
            }
        }
    }

    async fn set_up_with_metrics(
        &self,
        mounter: &mut impl Mounter,
    ) -> Result<MountedVolume, Error> {
        let start = Instant::now();
        let remind = |time| {
            let name = &self.name;
            let message =
                format!("MountVolume.SetUp has not finished for volume {name:?} after {time}");
            let recorder = &self.context.recorder;
            recorder.pod_warning(&self.pod(), EventReason::FailedMount, message);
        };
        let outcome = warn_while_slow(mounter.set_up(self), remind).await;
        if !matches!(outcome, Err(Error::Stopped)) {
            let plugin = plugin_name(outcome.as_ref().ok().map(|mounted| &*mounted.path));
            record_storage_operation("volume_mount", &plugin, outcome.is_ok(), start.elapsed());
        }
        outcome
    }

    fn set_state(&self, new: VolumeState) {
        self.state
            .send_if_modified(|state| std::mem::replace(state, new.clone()) != new);
    }

    /// As in upstream, a successful mount has an event only for a raw block volume.
    fn record_mapped_event(&self, mounted: &MountedVolume) {
        let is_new = !matches!(*self.state.borrow(), VolumeState::Ready(_));
        if mounted.kind == MountKind::BlockDevice && is_new && !self.has_started() {
            let message = format!(
                "MapVolume.MapPodDevice succeeded for volume {:?}",
                mounted.name
            );
            let recorder = &self.context.recorder;
            recorder.pod_normal(&self.pod(), EventReason::SuccessfulMountVolume, message);
        }
    }

    async fn report_failure(&self, error: &Error, cause: String, mounter: &mut impl Mounter) {
        let (reason, operation) = match error {
            Error::NoAttachController => (EventReason::FailedAttachVolume, "AttachVolume.Attach"),
            _ if mounter.is_block() => (EventReason::FailedMapVolume, "MapVolume.SetUp"),
            _ => (EventReason::FailedMount, "MountVolume.SetUp"),
        };
        let message = format!("{operation} failed for volume {:?} : {cause}", self.name);
        self.context
            .recorder
            .pod_warning(&self.pod(), reason, message);
        // A volume that works stays usable when a refresh fails.
        if !matches!(*self.state.borrow(), VolumeState::Ready(_)) {
            let existing_mount = mounter.existing_mount().await;
            self.set_state(
                existing_mount.map_or(VolumeState::Waiting(Some(cause)), VolumeState::Ready),
            );
        }
    }
}

/// The span for work on one volume of a pod. Create it inside the pod's span.
pub(super) fn volume_span(name: &str) -> Span {
    tracing::info_span!("volume", volume = name)
}

/// Resolves when the value changes. Never resolves once the sender has been dropped.
pub(super) async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}
