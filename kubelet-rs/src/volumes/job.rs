//! The work on one volume of one pod, and the interface that each kind of volume implements.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use component::api::bounded;
use k8s_openapi::api::core::v1::Pod;
use kube::Client;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::layout::{PodPaths, plugin_name};
use super::retry::Retry;
use super::{Error, Volumes};
use crate::metrics::record_storage_work;
use crate::overdue::with_reminders;
use crate::spec::{PodExt, container_statuses};

pub(super) trait Mounter: Send {
    /// Mounts the volume, adopts what is on disk, or brings it up to date. It is never cancelled: it wraps the
    /// waits that are safe to give up in `Job::unless_stopped`.
    fn set_up(&mut self, job: &Job) -> impl Future<Output = Result<Mounted, Error>> + Send;

    /// Resolves when there is a reason to call `set_up` again. Cancel-safe.
    fn stale(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// What an earlier run left that containers can use although `set_up` has failed.
    fn left_over(&self) -> Option<Mounted> {
        None
    }

    /// Whether the volume is known to be a raw block device, whose events have other names.
    fn is_block(&self) -> bool {
        false
    }
}

/// A volume that containers can use.
#[derive(Clone, PartialEq)]
pub(super) struct Mounted {
    pub(super) path: PathBuf,
    /// The volume's name on disk. For a claim it is the PersistentVolume's.
    pub(super) name: String,
    pub(super) read_only: bool,
    pub(super) usage: Usage,
    /// A group that the PersistentVolume asks its users to be in.
    pub(super) group: Option<i64>,
}

impl Mounted {
    pub(super) fn new(job: &Job, path: PathBuf, usage: Usage) -> Self {
        Self {
            path,
            name: job.name.clone(),
            read_only: usage == Usage::Projection,
            usage,
            group: None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Usage {
    /// Files that we wrote.
    Projection,
    /// A file system that the runtime may relabel for SELinux.
    Managed,
    /// A path that others use too, and that stays as it is.
    Foreign,
    Device,
}

#[derive(Clone, PartialEq)]
pub(super) enum State {
    /// No container names the volume, so it is not mounted.
    Unused,
    Waiting(Option<String>),
    Ready(Mounted),
}

pub(super) struct Job {
    pub(super) node: Volumes,
    pub(super) pod: watch::Receiver<Arc<Pod>>,
    pub(super) uid: String,
    pub(super) namespace: String,
    /// The volume's name in the pod's spec.
    pub(super) name: String,
    pub(super) paths: PodPaths,
    pub(super) stop: CancellationToken,
    pub(super) state: watch::Sender<State>,
}

impl Job {
    pub(super) fn pod(&self) -> Arc<Pod> {
        self.pod.borrow().clone()
    }

    /// Whether a container has ever been made, which means that all volumes were once set up in full.
    pub(super) fn has_started(&self) -> bool {
        container_statuses(self.pod().pod_status()).any(|status| status.container_id.is_some())
    }

    pub(super) async fn unless_stopped<T>(
        &self,
        wait: impl Future<Output = T>,
    ) -> Result<T, Error> {
        self.stop
            .run_until_cancelled(wait)
            .await
            .ok_or(Error::Stopped)
    }

    /// Makes one request to the API server. `action` completes "cannot ...".
    pub(super) async fn request<T, F>(
        &self,
        action: String,
        request: impl FnOnce(Client) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let answer = async { request(self.node.context.connection.client().await).await };
        self.unless_stopped(bounded(answer))
            .await?
            .map_err(|cause| Error::api(action, cause))
    }

    /// Keeps the volume set up until the pod stops.
    pub(super) async fn keep(&self, mut mounter: impl Mounter) {
        let mut failing = None;
        while !self.stop.is_cancelled() {
            let mut retry = failing.take().unwrap_or_else(Retry::new);
            match self.set_up_measured(&mut mounter).await {
                Ok(mounted) => {
                    self.tell_if_mapped(&mounted);
                    self.publish(State::Ready(mounted));
                }
                Err(Error::Stopped) => return,
                Err(error) => {
                    if let Some(message) = retry.news(&error) {
                        self.report(message, &mounter);
                    }
                    failing = Some(retry);
                }
            }
            tokio::select! {
                () = self.stop.cancelled() => {}
                () = mounter.stale() => {}
                Some(()) = futures::future::OptionFuture::from(failing.as_mut().map(Retry::pause)) => {}
            }
        }
    }

    async fn set_up_measured(&self, mounter: &mut impl Mounter) -> Result<Mounted, Error> {
        let began = Instant::now();
        let remind = |time| {
            let name = &self.name;
            let message =
                format!("MountVolume.SetUp has not finished for volume {name:?} after {time}");
            let recorder = &self.node.context.recorder;
            recorder.warning(&self.pod(), "FailedMount", message);
        };
        let outcome = with_reminders(mounter.set_up(self), remind).await;
        if !matches!(outcome, Err(Error::Stopped)) {
            let plugin = plugin_name(outcome.as_ref().ok().map(|mounted| &*mounted.path));
            record_storage_work("volume_mount", &plugin, outcome.is_ok(), began.elapsed());
        }
        outcome
    }

    fn publish(&self, new: State) {
        self.state
            .send_if_modified(|state| std::mem::replace(state, new.clone()) != new);
    }

    /// As upstream, only a raw block device has an event for its success.
    fn tell_if_mapped(&self, mounted: &Mounted) {
        let is_new = !matches!(*self.state.borrow(), State::Ready(_));
        if mounted.usage == Usage::Device && is_new && !self.has_started() {
            let message = format!(
                "MapVolume.MapPodDevice succeeded for volume {:?}",
                mounted.name
            );
            let recorder = &self.node.context.recorder;
            recorder.normal(&self.pod(), "SuccessfulMountVolume", message);
        }
    }

    fn report(&self, cause: String, mounter: &impl Mounter) {
        let (reason, operation) = match mounter.is_block() {
            true => ("FailedMapVolume", "MapVolume"),
            false => ("FailedMount", "MountVolume"),
        };
        let message = format!(
            "{operation}.SetUp failed for volume {:?} : {cause}",
            self.name
        );
        self.node
            .context
            .recorder
            .warning(&self.pod(), reason, message);
        // A volume that works stays usable when a refresh fails.
        if !matches!(*self.state.borrow(), State::Ready(_)) {
            let left_over = mounter.left_over();
            self.publish(left_over.map_or(State::Waiting(Some(cause)), State::Ready));
        }
    }
}

/// Resolves when the value has changed; never, if its sender is gone.
pub(super) async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}
