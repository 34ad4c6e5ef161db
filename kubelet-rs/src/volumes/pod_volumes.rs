//! The volumes of one pod. Each has its own task, so that they are mounted concurrently.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::context::Context;
use super::csi::driver::Drivers;
use super::csi::in_tree;
use super::csi::mounter::CsiMounter;
use super::empty_dir::EmptyDir;
use super::error::{Error, failed_precondition};
use super::host_path::HostPath;
use super::kind::VolumeKind;
use super::layout::PodPaths;
use super::persistent::claim::ClaimMounter;
use super::persistent::mount_spec::MountSpec;
use super::persistent::nfs::Nfs;
use super::persistent::shared::SharedVolumes;
use super::projection::Projection;
use super::references::is_used;
use super::task::{MountedVolume, Mounter, VolumeState, VolumeTask, volume_span};
use super::trust_bundle_watch::TrustBundleCache;
use super::unsupported::supported_kind;
use crate::ids::PodUid;
use crate::panic_recovery;
use crate::spec::PodExt;

/// The tasks end on `stop`, or when the last clone is dropped. Neither unmounts anything.
#[derive(Clone)]
pub(crate) struct PodVolumes(Arc<Inner>);

struct Inner {
    paths: PodPaths,
    states: BTreeMap<String, watch::Receiver<VolumeState>>,
    tasks: TaskTracker,
    stop: DropGuard,
}

impl PodVolumes {
    pub(super) fn start(
        context: &Arc<Context>,
        drivers: &Drivers,
        shared: &SharedVolumes,
        trust_bundles: &TrustBundleCache,
        updates: watch::Receiver<Arc<Pod>>,
    ) -> Self {
        let pod = updates.borrow().clone();
        let uid = PodUid::from(pod.uid().unwrap_or_default());
        let paths = PodPaths::new(&context.root_dir, &uid);
        let stop = CancellationToken::new();
        let tasks = TaskTracker::new();
        let mut states = BTreeMap::new();
        for volume in pod
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
            // The runtime mounts these.
            .filter(|volume| volume.image.is_none())
        {
            let initial_state = if is_used(&pod, &volume.name) {
                VolumeState::Waiting(None)
            } else {
                VolumeState::Unused
            };
            let (state, receiver) = watch::channel(initial_state);
            states.insert(volume.name.clone(), receiver);
            let task = VolumeTask {
                context: context.clone(),
                drivers: drivers.clone(),
                shared: shared.clone(),
                trust_bundles: trust_bundles.clone(),
                pod: updates.clone(),
                uid: uid.clone(),
                namespace: pod.namespace().unwrap_or_default(),
                name: volume.name.clone(),
                paths: paths.clone(),
                stop: stop.clone(),
                state,
            };
            let keep_mounted = async move { panic_recovery::restart_on_panic(|| run(&task)).await };
            let keep_mounted = keep_mounted.instrument(volume_span(&volume.name));
            context
                .tasks
                .spawn_finite("volume", tasks.track_future(keep_mounted));
        }
        tasks.close();
        Self(Arc::new(Inner {
            paths,
            states,
            tasks,
            stop: stop.drop_guard(),
        }))
    }

    /// Resolves once every volume that a container names is set up.
    pub(crate) async fn wait_until_all_mounted(&self) {
        for state in self.0.states.values() {
            if state
                .clone()
                .wait_for(|state| !matches!(state, VolumeState::Waiting(_)))
                .await
                .is_err()
            {
                std::future::pending().await
            }
        }
    }

    pub(super) fn pending_mount_message(&self) -> Option<String> {
        self.0
            .states
            .iter()
            .find_map(|(name, state)| match &*state.borrow() {
                VolumeState::Waiting(Some(cause)) => {
                    Some(format!("volume {name:?} is not mounted: {cause}"))
                }
                VolumeState::Waiting(None) => Some(format!("volume {name:?} is not mounted yet")),
                VolumeState::Unused | VolumeState::Ready(_) => None,
            })
    }

    /// Stops the tasks. Waits for any mount or CSI call in progress, because it may still succeed.
    pub(crate) async fn stop(&self) {
        self.0.stop.token().cancel();
        self.0.tasks.wait().await;
    }

    /// `stop` waits until this token is dropped. Work in the pod's directory that can outlive its caller holds one, so
    /// that it cannot create a mount or a file after the pod has been removed.
    pub(crate) fn cleanup_guard(&self) -> TaskTrackerToken {
        self.0.tasks.token()
    }

    /// The groups that PersistentVolumes name in `pv.beta.kubernetes.io/gid`. Complete once the volumes are ready.
    pub(crate) fn supplemental_groups(&self) -> Vec<i64> {
        self.0
            .states
            .keys()
            .filter_map(|name| self.get_mounted(name)?.supplemental_group)
            .collect()
    }

    pub(super) fn get_mounted(&self, name: &str) -> Option<MountedVolume> {
        match &*self.0.states.get(name)?.borrow() {
            VolumeState::Ready(mounted) => Some(mounted.clone()),
            _ => None,
        }
    }

    /// The path of each volume that a container uses, or `None` if it is not mounted.
    pub(super) fn mount_paths(&self) -> impl Iterator<Item = Option<PathBuf>> {
        let used = self
            .0
            .states
            .iter()
            .filter(|(_, state)| *state.borrow() != VolumeState::Unused);
        used.map(|(name, _)| self.get_mounted(name).map(|mounted| mounted.path))
    }

    pub(super) fn paths(&self) -> &PodPaths {
        &self.0.paths
    }

    /// Waits for the first result, because a volume that only a new ephemeral container uses is mounted just then.
    pub(super) async fn wait_until_mounted(&self, name: &str) -> Result<MountedVolume, Error> {
        let Some(mut state) = self.0.states.get(name).cloned() else {
            failed_precondition!("the pod has no volume {name:?}")
        };
        let settled = state
            .wait_for(|state| {
                matches!(state, VolumeState::Ready(_) | VolumeState::Waiting(Some(_)))
            })
            .await;
        match settled.as_deref() {
            Ok(VolumeState::Ready(mounted)) => Ok(mounted.clone()),
            Ok(VolumeState::Waiting(Some(cause))) => {
                failed_precondition!("volume {name:?} is not mounted: {cause}")
            }
            _ => Err(Error::Stopped),
        }
    }
}

/// Finds a pod's volumes by its UID, without keeping them alive.
#[derive(Clone, Default)]
pub(super) struct PodVolumesByUid(Arc<Mutex<BTreeMap<PodUid, Weak<Inner>>>>);

impl PodVolumesByUid {
    pub(super) fn get(&self, uid: &PodUid) -> Option<PodVolumes> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(uid)?
            .upgrade()
            .map(PodVolumes)
    }

    pub(super) fn insert(&self, uid: PodUid, volumes: &PodVolumes) {
        let mut pods = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pods.retain(|_, volumes| volumes.strong_count() > 0);
        pods.insert(uid, Arc::downgrade(&volumes.0));
    }
}

async fn run(task: &VolumeTask) {
    let mut updates = task.pod.clone();
    let used = async {
        updates
            .wait_for(|pod| is_used(pod, &task.name))
            .await
            .is_ok()
    };
    if !task.unless_stopped(used).await.unwrap_or(false) {
        return;
    }
    OptionFuture::from(keep_mounted(task)).await;
}

/// The future is boxed, so that a task takes only as much memory as its kind of volume needs.
fn keep_mounted(task: &VolumeTask) -> Option<BoxFuture<'_, ()>> {
    let pod = task.pod();
    let mut volumes = pod.pod_spec().volumes.iter().flatten();
    let volume = volumes.find(|volume| volume.name == task.name)?;
    Some(match supported_kind(&pod, volume) {
        Ok(VolumeKind::Image) => return None,
        Ok(VolumeKind::EmptyDir(source)) => task.keep_mounted(EmptyDir(source.clone())).boxed(),
        Ok(VolumeKind::HostPath(source)) => task.keep_mounted(HostPath(source.clone())).boxed(),
        Ok(VolumeKind::Nfs(source)) => {
            let nfs = Nfs::new(source.clone(), MountSpec::inline(&task.name));
            task.keep_mounted(nfs).boxed()
        }
        Ok(VolumeKind::Csi(source)) => {
            let csi = CsiMounter::inline(task, source.clone());
            task.keep_mounted(csi).boxed()
        }
        Ok(VolumeKind::Claim(source)) => task.keep_mounted(ClaimMounter::new(task, source)).boxed(),
        Ok(VolumeKind::Projection(source)) => {
            task.keep_mounted(Projection::new(task, source)).boxed()
        }
        Ok(VolumeKind::InTree(source)) => match in_tree::mounter(task, source) {
            Ok(csi) => task.keep_mounted(csi).boxed(),
            Err(error) => task.keep_mounted(Refused(error.to_string())).boxed(),
        },
        Err(refusal) => task.keep_mounted(Refused(refusal)).boxed(),
    })
}

/// Holds the reason why a volume cannot be mounted.
struct Refused(String);

impl Mounter for Refused {
    async fn set_up(&mut self, _: &VolumeTask) -> Result<MountedVolume, Error> {
        Err(Error::FailedPrecondition(self.0.clone()))
    }
}
