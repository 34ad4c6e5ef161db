//! The sync loop, which gives every pod its task. It admits the pods that the sources list, terminates those that
//! they drop, and cleans up orphans.

mod admit;
mod gauges;
mod orphans;
mod pending_pod;
mod task_handle;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::tasks::Heartbeat;
use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use self::pending_pod::PendingPod;
use self::task_handle::{TaskHandle, TaskStage};
use super::context::PodContext;
use super::orphan;
use super::task::{self, PodUpdate, SourceState, SupervisorChannels};
use crate::admission::{Admission, Rejection};
use crate::ids::PodUid;
use crate::panic_recovery;
use crate::pod_store::KillRequest;
use crate::runtime::{PlegEvent, RuntimePods};
use crate::sources::PodSet;
use crate::sources::mirror::{self, StaticPod};
use crate::spec::PodExt;

/// The name of the supervisor's task, which is also upstream's name for its check in `/healthz`.
pub(crate) const SYNC_LOOP: &str = "syncloop";
const ORPHAN_CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct SupervisorInputs {
    pub(crate) api_pods: watch::Receiver<PodSet>,
    pub(crate) static_pods: watch::Receiver<PodSet>,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    /// The pods that the runtime had at its last listing.
    pub(crate) runtime_pods: RuntimePods,
    pub(crate) runtime_events: mpsc::Receiver<PlegEvent>,
    /// Each request comes with the UID of the pod to kill.
    pub(crate) kill_requests: mpsc::UnboundedReceiver<(PodUid, KillRequest)>,
}

pub(crate) struct Supervisor {
    context: Arc<PodContext>,
    inputs: SupervisorInputs,
    admission: Admission,
    /// The static pods that should have a mirror pod.
    mirrored_pods: watch::Sender<mirror::StaticPods>,
    /// The pods that have a task, by UID.
    handles: HashMap<PodUid, TaskHandle>,
    /// The pods that wait for admission, by UID.
    pending: HashMap<PodUid, PendingPod>,
    /// As the static pods had it at the last reconciliation.
    times_put_back: BTreeMap<PodUid, u32>,
    /// Each task returns its pod's UID.
    tasks: JoinSet<PodUid>,
    terminated_sender: mpsc::UnboundedSender<PodUid>,
    terminated_uids: mpsc::UnboundedReceiver<PodUid>,
}

impl Supervisor {
    pub(crate) fn new(
        context: Arc<PodContext>,
        inputs: SupervisorInputs,
        admission: Admission,
        mirrored_pods: watch::Sender<mirror::StaticPods>,
    ) -> Self {
        let (terminated_sender, terminated_uids) = mpsc::unbounded_channel();
        Self {
            context,
            inputs,
            admission,
            mirrored_pods,
            handles: HashMap::new(),
            pending: HashMap::new(),
            times_put_back: BTreeMap::new(),
            tasks: JoinSet::new(),
            terminated_sender,
            terminated_uids,
        }
    }

    pub(crate) async fn run(mut self, heartbeat: Heartbeat) {
        // Export the counter at zero, so that an alert on its increase fires for the first panic.
        LazyLock::force(&panic_recovery::POD_TASK_PANICS);
        let mut next_cleanup = Instant::now();
        loop {
            let retry_at = self.reconcile();
            let sources_ready = self.inputs.api_pods.borrow().is_synced
                && self.inputs.static_pods.borrow().is_synced;
            // This loop repeats only for events that need no reconciliation.
            loop {
                let waiting = heartbeat.waiting();
                tokio::select! {
                    Some(uid) = self.terminated_uids.recv() => self.pod_terminated(&uid),
                    Some((uid, request)) = self.inputs.kill_requests.recv() => self.kill_pod(&uid, request),
                    Ok(()) = self.inputs.api_pods.changed() => {}
                    Ok(()) = self.inputs.static_pods.changed() => {}
                    Ok(()) = self.inputs.node.changed() => {}
                    Some(Ok(uid)) = self.tasks.join_next() => {
                        self.handles.remove(&uid);
                        self.inputs.runtime_pods.remove(&uid);
                    }
                    Some(event) = self.inputs.runtime_events.recv() => match event {
                        PlegEvent::Relisted(runtime_pods) => {
                            self.inputs.runtime_pods = runtime_pods;
                            component::memory::trim_heap();
                        }
                        PlegEvent::PodChanged(uid) => {
                            if let Some(handle) = self.handles.get(&uid) {
                                handle.resync.notify_one();
                            }
                            continue;
                        }
                    },
                    () = tokio::time::sleep_until(retry_at.unwrap_or(next_cleanup)), if retry_at.is_some() => {}
                    () = tokio::time::sleep_until(next_cleanup), if sources_ready => {
                        // A cleanup that hangs must count as a stall.
                        drop(waiting);
                        self.remove_orphaned_resources().await;
                        next_cleanup = Instant::now() + ORPHAN_CLEANUP_INTERVAL;
                    }
                }
                break;
            }
        }
    }

    /// Brings the tasks in line with the sources. Returns when to retry the pods that wait for admission.
    fn reconcile(&mut self) -> Option<Instant> {
        let api_pods = self.inputs.api_pods.borrow_and_update().clone();
        let static_pods = self.inputs.static_pods.borrow_and_update().clone();
        // This comes after reading the sources, so that a terminated pod's resources are always free by the time its
        // replacement is admitted.
        while let Ok(uid) = self.terminated_uids.try_recv() {
            self.pod_terminated(&uid);
        }
        let desired: BTreeMap<_, _> = api_pods
            .pods
            .iter()
            .chain(&static_pods.pods)
            .filter(|(_, pod)| !pod.is_mirror())
            .collect();
        for (uid, handle) in &mut self.handles {
            let was_away =
                static_pods.times_put_back.get(uid) > self.times_put_back.get(uid).or(Some(&0));
            if was_away || !desired.contains_key(uid) {
                handle.remove(api_pods.missing_from_relist.contains(uid));
            }
        }
        self.times_put_back.clone_from(&static_pods.times_put_back);
        self.remove_runtime_orphans(&desired, &api_pods, &static_pods);
        self.release_vanished_pods(&api_pods, &static_pods);
        let retry_at = self.admit_new_pods(&desired, &api_pods);
        for (uid, pod) in desired {
            self.update_task(uid, pod, &api_pods);
        }
        if api_pods.is_synced && static_pods.is_synced {
            // Even with no pod, since the last kubelet may have left totals in the cgroups.
            self.admission.update_qos_requests();
        }
        self.publish_mirrored_pods(&static_pods);
        gauges::update(self.handles.values(), &api_pods);
        retry_at
    }

    fn update_task(&mut self, uid: &PodUid, pod: &Arc<Pod>, api_pods: &PodSet) {
        let Some(handle) = self.handles.get(uid) else {
            return;
        };
        handle.updates.send_if_modified(|update| {
            // A removal is final. If the pod is back, it gets a new task once this one has ended.
            if update.source_state.is_gone() {
                update.is_back = true;
                return false;
            }
            let api_object = api_object(pod, api_pods);
            let (pod, pending_resize) = self.admission.allocate(pod);
            let is_same = Arc::ptr_eq(&pod, &update.pod)
                && api_object.as_ref().map(Arc::as_ptr)
                    == update.api_object.as_ref().map(Arc::as_ptr)
                && pending_resize == update.pending_resize;
            update.pod = pod;
            update.api_object = api_object;
            update.pending_resize = pending_resize;
            !is_same
        });
    }

    fn kill_pod(&mut self, uid: &PodUid, request: KillRequest) {
        if let Some(handle) = self.handles.get_mut(uid) {
            handle.kill(request);
        }
    }

    fn pod_terminated(&mut self, uid: &PodUid) {
        self.admission.release(uid);
        if let Some(handle) = self.handles.get_mut(uid) {
            handle.stage = TaskStage::Terminated;
        }
    }

    /// A removed static pod keeps its mirror pod while it is terminating, so that `kubectl` still shows it. Once it is
    /// overdue, its mirror pod makes way for that of its replacement.
    fn publish_mirrored_pods(&self, static_pods: &PodSet) {
        let mut mirrored = mirror::StaticPods {
            by_name: BTreeMap::new(),
            unreadable: static_pods.unreadable.clone(),
            is_synced: static_pods.is_synced,
        };
        for handle in self.handles.values() {
            let update = handle.updates.borrow();
            let keeps_mirror = !update.source_state.is_gone() || handle.overdue_at().is_some();
            if update.pod.is_static() && keeps_mirror {
                let static_pod = StaticPod {
                    pod: update.pod.clone(),
                    has_stopped: handle.stage == TaskStage::Terminated,
                };
                mirrored.by_name.insert(update.pod.full_name(), static_pod);
            }
        }
        self.mirrored_pods.send_if_modified(|known| {
            let has_changed = *known != mirrored;
            *known = mirrored;
            has_changed
        });
    }

    fn spawn_desired(&mut self, pod: Arc<Pod>, rejection: Option<Rejection>, api_pods: &PodSet) {
        self.spawn(PodUpdate {
            api_object: api_object(&pod, api_pods),
            pod,
            source_state: SourceState::Listed,
            rejection,
            kill_request: None,
            pending_resize: None,
            is_back: false,
        });
    }

    fn spawn_orphan(&mut self, uid: &PodUid, namespace: &str, name: &str) {
        let pod = Arc::new(orphan::stub(uid, namespace, name));
        let _span = pod.span().entered();
        tracing::info!("removing what is left of a pod that no source names");
        self.spawn(PodUpdate {
            pod,
            api_object: None,
            source_state: SourceState::Orphaned,
            rejection: None,
            kill_request: None,
            pending_resize: None,
            is_back: false,
        });
    }

    fn spawn(&mut self, update: PodUpdate) {
        let uid = update.pod.pod_uid();
        let span = update.pod.span();
        self.pending.remove(&uid);
        let handle = TaskHandle::new(update);
        let channels = SupervisorChannels {
            updates: handle.updates.subscribe(),
            resync: handle.resync.clone(),
            terminated: self.terminated_sender.clone(),
        };
        self.handles.insert(uid.clone(), handle);
        let context = self.context.clone();
        let task = async move {
            // After a panic, the task adopts the pod again just as a restarted kubelet would.
            panic_recovery::restart_on_panic(|| task::run(context.clone(), channels.clone())).await;
            uid
        };
        self.tasks.spawn(task.instrument(span));
    }
}

/// The object that the pod's status is written to. A static pod has none until its mirror pod exists.
fn api_object(pod: &Arc<Pod>, api_pods: &PodSet) -> Option<Arc<Pod>> {
    if !api_pods.is_synced {
        // The pod is known only from disk, and the API server may have ended it since.
        None
    } else if pod.is_static() {
        let mut candidates = api_pods.pods.values();
        candidates
            .find(|candidate| mirror::is_mirror_of(candidate, pod))
            .cloned()
    } else {
        Some(pod.clone())
    }
}
