//! The state of a persistent volume that its pods share: which pods use it, and whether it is staged.
//!
//! Each volume has a task that handles one request at a time, so staging and unstaging never overlap, and a request
//! that hangs blocks only that volume. A volume is in use from when its first pod is added until it has been
//! unstaged.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use component::Tasks;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{Instrument, Span};

use super::mount_spec::{AccessMode, MountSpec};
use crate::ids::PodUid;
use crate::panic_recovery::catch_panic;
use crate::retry;
use crate::volumes::csi::driver::Drivers;
use crate::volumes::csi::staged::StagedVolume;
use crate::volumes::csi::{unmount, volume_data};
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::host::hanging::blocking_on_own_thread;
use crate::volumes::host::mounts;

/// A placeholder UID that keeps a volume without pods in use until it has been unstaged.
pub(crate) const NO_POD: &str = "";

/// The mount that a volume's pods share. It is removed when the last pod goes.
pub(crate) enum StagingMount {
    Csi(StagedVolume),
    LocalDisk(PathBuf),
}

#[derive(Default)]
pub(crate) struct SharedVolume {
    pub(crate) pod_uids: BTreeSet<PodUid>,
    /// Set before the first attempt to stage, because even a failed attempt may need undoing.
    pub(crate) staging: Option<StagingMount>,
    is_staged: bool,
    /// The label that it is mounted with, which all of its pods must have.
    pub(crate) selinux_label: Option<String>,
}

enum Request {
    AddPod {
        pod_uid: PodUid,
        is_exclusive: bool,
        selinux_label: Option<String>,
    },
    Stage(StagingMount, BoxFuture<'static, Result<(), Error>>),
    RemovePod {
        pod_uid: PodUid,
    },
    /// Replaces the pod with [`NO_POD`], without unstaging.
    RemovePodWithoutUnstaging {
        pod_uid: PodUid,
    },
}

/// A request and the channel for its reply, which says whether the volume now has at most one pod.
type QueuedRequest = (Request, oneshot::Sender<Result<bool, Error>>);

struct RequestQueue {
    sender: mpsc::UnboundedSender<QueuedRequest>,
    /// The pods that have asked to be added and have not been removed, including those whose request is queued or
    /// failed.
    requesting_pods: BTreeSet<PodUid>,
}

#[derive(Clone)]
pub(crate) struct SharedVolumes {
    /// By unique volume name.
    queues: Arc<Mutex<BTreeMap<String, RequestQueue>>>,
    tasks: Tasks,
    drivers: Drivers,
    /// The unique names of the CSI volumes, for the Node's `volumesInUse`.
    pub(crate) in_use: watch::Sender<BTreeSet<String>>,
}

impl SharedVolumes {
    pub(crate) fn new(
        tasks: Tasks,
        drivers: Drivers,
        reconstructed: BTreeMap<String, SharedVolume>,
    ) -> Self {
        let shared = Self {
            queues: Arc::default(),
            tasks,
            drivers,
            in_use: Default::default(),
        };
        for (name, volume) in reconstructed {
            let mut queues = shared.queues();
            queues.insert(name.clone(), shared.spawn_task(name, volume));
        }
        for name in shared.volumes_of(&NO_POD.into()) {
            shared.unstage_unused(name);
        }
        shared
    }

    /// Returns whether this is the volume's only pod.
    pub(crate) async fn add_pod(
        &self,
        name: &str,
        uid: &PodUid,
        mount_spec: &MountSpec,
    ) -> Result<bool, Error> {
        self.send_request(
            name,
            Request::AddPod {
                pod_uid: uid.clone(),
                is_exclusive: mount_spec.has_access_mode(AccessMode::ReadWriteOncePod),
                selinux_label: mount_spec.selinux_label.clone(),
            },
        )
        .await
    }

    /// Runs `stage`, unless the volume has been staged since the kubelet started. Call `add_pod` first.
    pub(crate) async fn stage(
        &self,
        name: &str,
        staging: StagingMount,
        stage: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> Result<(), Error> {
        self.send_request(name, Request::Stage(staging, Box::pin(stage)))
            .await?;
        Ok(())
    }

    pub(crate) async fn remove_pod_from_all(&self, uid: &PodUid) {
        let names = self.volumes_of(uid);
        futures::future::join_all(names.iter().map(|name| self.remove_pod(name, uid))).await;
    }

    /// Unstages the volume if this was its last pod. If that fails, it is retried in the background, so that the
    /// pod can be deleted: a replacement may be waiting for that.
    pub(crate) async fn remove_pod(&self, name: &str, uid: &PodUid) {
        let pod_uid = uid.clone();
        if self
            .send_request(
                name,
                Request::RemovePod {
                    pod_uid: pod_uid.clone(),
                },
            )
            .await
            .is_err()
        {
            self.send_request(name, Request::RemovePodWithoutUnstaging { pod_uid })
                .await
                .ok();
            self.unstage_unused(name.to_owned());
        }
    }

    fn unstage_unused(&self, name: String) {
        let shared = self.clone();
        let span = shared_volume_span(&name);
        let unstage = async move {
            let attempt = || {
                shared.send_request(
                    &name,
                    Request::RemovePod {
                        pod_uid: NO_POD.into(),
                    },
                )
            };
            let report = |cause| tracing::warn!("a volume that no pod uses stays staged: {cause}");
            retry::until_ok(attempt, report).await;
        };
        self.tasks
            .spawn_finite("volume-sweep", unstage.instrument(span));
    }

    fn volumes_of(&self, uid: &PodUid) -> Vec<String> {
        let queues = self.queues();
        let used = queues
            .iter()
            .filter(|(_, entry)| entry.requesting_pods.contains(uid));
        used.map(|(name, _)| name.clone()).collect()
    }

    fn queues(&self) -> MutexGuard<'_, BTreeMap<String, RequestQueue>> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn send_request(&self, name: &str, request: Request) -> Result<bool, Error> {
        let (reply, response) = oneshot::channel();
        {
            let mut queues = self.queues();
            let entry = queues
                .entry(name.to_owned())
                .or_insert_with(|| self.spawn_task(name.to_owned(), SharedVolume::default()));
            if let Request::AddPod { pod_uid, .. } = &request {
                entry.requesting_pods.insert(pod_uid.clone());
            }
            entry
                .sender
                .send((request, reply))
                .map_err(|_| Error::Stopped)?;
        }
        response.await.map_err(|_| Error::Stopped)?
    }

    fn spawn_task(&self, name: String, volume: SharedVolume) -> RequestQueue {
        if name.starts_with(volume_data::UNIQUE_NAME_PREFIX) {
            self.in_use
                .send_if_modified(|names| names.insert(name.clone()));
        }
        let (sender, requests) = mpsc::unbounded_channel();
        let requesting_pods = volume.pod_uids.clone();
        let span = shared_volume_span(&name);
        let handler = self.clone().handle_requests(name, volume, requests);
        self.tasks
            .spawn_finite("persistent-volume", handler.instrument(span));
        RequestQueue {
            sender,
            requesting_pods,
        }
    }

    async fn handle_requests(
        self,
        name: String,
        mut volume: SharedVolume,
        mut requests: mpsc::UnboundedReceiver<QueuedRequest>,
    ) {
        while let Some((request, reply)) = requests.recv().await {
            let removed_pod = match &request {
                Request::RemovePod { pod_uid } | Request::RemovePodWithoutUnstaging { pod_uid } => {
                    Some(pod_uid.clone())
                }
                _ => None,
            };
            let outcome = catch_panic(volume.apply(request, &self.drivers))
                .await
                .unwrap_or_else(|panicked| Err(panicked.into()));
            let mut queues = self.queues();
            if outcome.is_ok()
                && let Some(pod_uid) = removed_pod
                && let Some(entry) = queues.get_mut(&name)
            {
                entry.requesting_pods.remove(&pod_uid);
            }
            // Requests are queued under the same lock, so none can slip in between the check and the removal.
            if volume.pod_uids.is_empty() && requests.is_empty() {
                queues.remove(&name);
                self.in_use.send_if_modified(|names| names.remove(&name));
            }
            let pod_count = volume
                .pod_uids
                .iter()
                .filter(|pod_uid| **pod_uid != NO_POD)
                .count();
            // The caller may have stopped waiting.
            reply.send(outcome.map(|()| pod_count <= 1)).ok();
        }
    }
}

/// Has no parent, because the work outlives the pod that started it.
fn shared_volume_span(name: &str) -> Span {
    tracing::info_span!(parent: None, "volume", volume = name)
}

impl SharedVolume {
    async fn apply(&mut self, request: Request, drivers: &Drivers) -> Result<(), Error> {
        match request {
            Request::AddPod {
                pod_uid,
                is_exclusive,
                selinux_label,
            } => {
                let other = self
                    .pod_uids
                    .iter()
                    .find(|other| **other != NO_POD)
                    .filter(|_| !self.pod_uids.contains(&pod_uid));
                if let Some(other) = other.filter(|_| is_exclusive) {
                    failed_precondition!(
                        "volume uses the ReadWriteOncePod access mode and is already in use by another pod ({other})"
                    );
                }
                self.set_selinux_label(&pod_uid, selinux_label)?;
                self.pod_uids.insert(pod_uid);
            }
            Request::Stage(_, _) if self.is_staged => {}
            Request::Stage(staging, stage) => {
                let is_first_attempt = self.staging.replace(staging).is_none();
                let outcome = stage.await;
                self.is_staged = outcome.is_ok();
                // A first attempt that the driver rejected staged nothing, so it needs no `NodeUnstageVolume`.
                if let Err(error) = &outcome
                    && let Some(StagingMount::Csi(staged)) = &self.staging
                    && is_first_attempt
                    && error.is_final()
                    && unmount::remove_staging_dirs(staged).await.is_ok()
                {
                    self.staging = None;
                }
                outcome?;
            }
            Request::RemovePod { pod_uid } => {
                if let Some(staging) = self
                    .staging
                    .as_ref()
                    .filter(|_| self.pod_uids.iter().all(|other| *other == pod_uid))
                {
                    self.is_staged = false;
                    staging.unstage(drivers).await?;
                    self.staging = None;
                }
                self.pod_uids.remove(&pod_uid);
            }
            Request::RemovePodWithoutUnstaging { pod_uid } => {
                self.pod_uids.remove(&pod_uid);
                self.pod_uids.insert(NO_POD.into());
            }
        }
        Ok(())
    }

    /// The label can change only while the volume has no other pod and is not staged.
    fn set_selinux_label(&mut self, pod_uid: &PodUid, label: Option<String>) -> Result<(), Error> {
        let is_taken = self.staging.is_some() || self.pod_uids.iter().any(|other| other != pod_uid);
        if is_taken && label != self.selinux_label {
            failed_precondition!(
                "conflicting SELinux labels of volume: {:?} and {:?}",
                self.selinux_label.as_deref().unwrap_or_default(),
                label.unwrap_or_default()
            );
        }
        self.selinux_label = label;
        Ok(())
    }
}

impl StagingMount {
    async fn unstage(&self, drivers: &Drivers) -> Result<(), Error> {
        match self {
            Self::Csi(staged) => unmount::unstage(drivers, staged).await,
            Self::LocalDisk(path) => {
                let path = path.clone();
                blocking_on_own_thread(move || mounts::unmount_and_remove_dir(&path)).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "kubernetes.io/csi/driver^handle";

    fn mount_spec(access_mode: AccessMode) -> MountSpec {
        MountSpec {
            access_modes: vec![access_mode],
            ..MountSpec::default()
        }
    }

    #[tokio::test]
    async fn a_volume_is_in_use_until_it_is_unstaged_after_its_last_pod() {
        let shared = SharedVolumes::new(
            Tasks::on_this_runtime(),
            Drivers::default(),
            BTreeMap::new(),
        );
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("staged");
        assert!(
            shared
                .add_pod(NAME, &"a".into(), &mount_spec(AccessMode::ReadWriteOnce))
                .await
                .unwrap()
        );
        assert!(
            !shared
                .add_pod(NAME, &"b".into(), &mount_spec(AccessMode::ReadWriteOnce))
                .await
                .unwrap()
        );
        std::fs::create_dir_all(directory.join("data")).unwrap();
        shared
            .stage(NAME, StagingMount::LocalDisk(directory.clone()), async {
                Ok(())
            })
            .await
            .unwrap();
        shared
            .stage(NAME, StagingMount::LocalDisk(directory.clone()), async {
                failed_precondition!("staged twice")
            })
            .await
            .unwrap();

        shared.remove_pod_from_all(&"a".into()).await;
        shared.remove_pod_from_all(&"b".into()).await;
        assert!(
            shared.in_use.borrow().contains(NAME),
            "the directory holds data"
        );
        std::fs::remove_dir(directory.join("data")).unwrap();
        shared
            .in_use
            .subscribe()
            .wait_for(BTreeSet::is_empty)
            .await
            .unwrap();
        assert!(!directory.exists());
        assert!(shared.in_use.borrow().is_empty() && shared.queues().is_empty());
    }

    #[tokio::test]
    async fn a_pod_with_another_selinux_label_waits_until_the_volume_is_free() {
        let shared = SharedVolumes::new(
            Tasks::on_this_runtime(),
            Drivers::default(),
            BTreeMap::new(),
        );
        let add = async |pod: &str, label: Option<&str>| {
            let mount_spec = MountSpec {
                selinux_label: label.map(Into::into),
                ..MountSpec::default()
            };
            shared.add_pod(NAME, &pod.into(), &mount_spec).await
        };
        add("a", Some("one")).await.unwrap();
        add("b", Some("one")).await.unwrap();
        assert!(add("c", None).await.is_err());
        shared.remove_pod_from_all(&"a".into()).await;
        assert_eq!(
            add("c", Some("two")).await.unwrap_err().to_string(),
            r#"conflicting SELinux labels of volume: "one" and "two""#
        );
        shared.remove_pod_from_all(&"b".into()).await;
        add("c", Some("two")).await.unwrap();
    }

    #[tokio::test]
    async fn a_read_write_once_pod_volume_has_one_pod_at_a_time() {
        let shared = SharedVolumes::new(
            Tasks::on_this_runtime(),
            Drivers::default(),
            BTreeMap::new(),
        );
        let once = mount_spec(AccessMode::ReadWriteOncePod);
        shared.add_pod(NAME, &"a".into(), &once).await.unwrap();
        shared.add_pod(NAME, &"a".into(), &once).await.unwrap();
        assert!(shared.add_pod(NAME, &"b".into(), &once).await.is_err());
        shared.remove_pod_from_all(&"b".into()).await;
        assert!(shared.add_pod(NAME, &"b".into(), &once).await.is_err());
        shared.remove_pod_from_all(&"a".into()).await;
        shared.add_pod(NAME, &"b".into(), &once).await.unwrap();
    }
}
