//! The volumes of one pod: a task each, so that they are mounted side by side.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Volumes;
use super::container::is_used;
use super::csi::Csi;
use super::empty_dir::EmptyDir;
use super::error::{Error, unmet};
use super::host_path::HostPath;
use super::job::{Job, Mounted, State};
use super::layout::PodPaths;
use super::persistent::nfs::Nfs;
use super::persistent::{Claim, Terms};
use super::projection::Projection;
use crate::recovery;
use crate::spec::PodExt;

/// The work ends with `stop`, or when the last clone is dropped. Nothing is unmounted then.
#[derive(Clone)]
pub(crate) struct PodVolumes(Arc<Inner>);

struct Inner {
    paths: PodPaths,
    states: BTreeMap<String, watch::Receiver<State>>,
    tasks: TaskTracker,
    stop: DropGuard,
}

impl PodVolumes {
    pub(super) fn start(node: &Volumes, updates: watch::Receiver<Arc<Pod>>) -> Self {
        let pod = updates.borrow().clone();
        let uid = pod.uid().unwrap_or_default();
        let paths = PodPaths::new(&node.context.root_dir, &uid);
        let (stop, tasks, mut states) = (
            CancellationToken::new(),
            TaskTracker::new(),
            BTreeMap::new(),
        );
        for volume in pod
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten())
        {
            let (state, receiver) = watch::channel(if is_used(&pod, &volume.name) {
                State::Waiting(None)
            } else {
                State::Unused
            });
            states.insert(volume.name.clone(), receiver);
            let job = Job {
                node: node.clone(),
                pod: updates.clone(),
                uid: uid.clone(),
                namespace: pod.namespace().unwrap_or_default(),
                name: volume.name.clone(),
                paths: paths.clone(),
                stop: stop.clone(),
                state,
            };
            let keep = async move { recovery::until_done(&job.uid, || run(&job)).await };
            node.context
                .tasks
                .spawn_finite("volume", tasks.track_future(keep));
        }
        tasks.close();
        let inner = Arc::new(Inner {
            paths,
            states,
            tasks,
            stop: stop.drop_guard(),
        });
        node.pods.insert(uid, &inner);
        Self(inner)
    }

    /// Resolves once every volume that a container names is set up.
    pub(crate) async fn ready(&self) {
        for state in self.0.states.values() {
            if state
                .clone()
                .wait_for(|state| !matches!(state, State::Waiting(_)))
                .await
                .is_err()
            {
                std::future::pending().await
            }
        }
    }

    pub(super) fn waiting_for(&self) -> Option<String> {
        self.0
            .states
            .iter()
            .find_map(|(name, state)| match &*state.borrow() {
                State::Waiting(Some(cause)) => {
                    Some(format!("volume {name:?} is not mounted: {cause}"))
                }
                State::Waiting(None) => Some(format!("volume {name:?} is not mounted yet")),
                State::Unused | State::Ready(_) => None,
            })
    }

    /// Ends the work. A mount or a call to a driver that is under way is waited for, since it may still succeed.
    pub(crate) async fn stop(&self) {
        self.0.stop.token().cancel();
        self.0.tasks.wait().await;
    }

    /// `stop` waits until this is dropped. Work in the pod's folder that may outlive its caller takes one, so that it
    /// cannot leave a mount or a file behind the pod's removal.
    pub(crate) fn hold(&self) -> TaskTrackerToken {
        self.0.tasks.token()
    }

    /// The groups that PersistentVolumes name in `pv.beta.kubernetes.io/gid`. Complete once the volumes are ready.
    pub(crate) fn supplemental_groups(&self) -> Vec<i64> {
        self.0
            .states
            .keys()
            .filter_map(|name| self.if_mounted(name)?.group)
            .collect()
    }

    pub(super) fn if_mounted(&self, name: &str) -> Option<Mounted> {
        match &*self.0.states.get(name)?.borrow() {
            State::Ready(mounted) => Some(mounted.clone()),
            _ => None,
        }
    }

    /// For each volume that a container names, where it is mounted if it is.
    pub(super) fn places(&self) -> impl Iterator<Item = Option<PathBuf>> {
        let used = self
            .0
            .states
            .iter()
            .filter(|(_, state)| *state.borrow() != State::Unused);
        used.map(|(name, _)| self.if_mounted(name).map(|mounted| mounted.path))
    }

    pub(super) fn paths(&self) -> &PodPaths {
        &self.0.paths
    }

    /// Waits, since a volume that only a new ephemeral container names is mounted at that moment.
    pub(super) async fn mounted(&self, name: &str) -> Result<Mounted, Error> {
        let Some(mut state) = self.0.states.get(name).cloned() else {
            unmet!("the pod has no volume {name:?}")
        };
        let settled = state
            .wait_for(|state| matches!(state, State::Ready(_) | State::Waiting(Some(_))))
            .await;
        match settled.as_deref() {
            Ok(State::Ready(mounted)) => Ok(mounted.clone()),
            Ok(State::Waiting(Some(cause))) => unmet!("volume {name:?} is not mounted: {cause}"),
            _ => Err(Error::Stopped),
        }
    }
}

/// Finds a pod's volumes by its UID, without keeping them alive.
#[derive(Clone, Default)]
pub(super) struct Index(Arc<Mutex<BTreeMap<String, Weak<Inner>>>>);

impl Index {
    pub(super) fn get(&self, uid: &str) -> Option<PodVolumes> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(uid)?
            .upgrade()
            .map(PodVolumes)
    }

    fn insert(&self, uid: String, volumes: &Arc<Inner>) {
        let mut pods = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pods.retain(|_, volumes| volumes.strong_count() > 0);
        pods.insert(uid, Arc::downgrade(volumes));
    }
}

/// The futures are boxed so that each task is only as large as its own kind needs.
async fn run(job: &Job) {
    let mut updates = job.pod.clone();
    let used = async {
        updates
            .wait_for(|pod| is_used(pod, &job.name))
            .await
            .is_ok()
    };
    if !job.unless_stopped(used).await.unwrap_or(false) {
        return;
    }
    let declared = |pod: Arc<Pod>| {
        let mut volumes = pod.pod_spec().volumes.iter().flatten();
        volumes
            .find(|volume| volume.name == job.name)
            .cloned()
            .map(Box::new)
    };
    let Some(volume) = declared(job.pod()) else {
        return;
    };
    if let Some(projection) = Projection::new(job, &volume) {
        drop(volume);
        Box::pin(job.keep(projection)).await;
    } else if let Some(source) = volume.host_path {
        job.keep(HostPath(source)).await;
    } else if let Some(claim) = Claim::new(job, &volume) {
        Box::pin(job.keep(claim)).await;
    } else if let Some(source) = volume.csi {
        Box::pin(job.keep(Csi::inline(job, source))).await;
    } else if let Some(source) = volume.nfs {
        Box::pin(job.keep(Nfs::new(source, Terms::inline(job)))).await;
    } else {
        // A volume with no source is an emptyDir too.
        job.keep(EmptyDir(volume.empty_dir.unwrap_or_default()))
            .await;
    }
}
