//! Gives every pod its task: it admits what the sources want, retires what they drop, and adopts what is left over.

mod arrivals;
mod entry;
mod leftovers;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::tasks::Heartbeat;
use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::arrivals::WaitingPod;
use self::entry::{Entry, Stage};
use super::task::{self, Assignment, Ties};
use super::{Context, orphan};
use crate::admission::{Admission, Rejection};
use crate::recovery;
use crate::registry::Failure;
use crate::runtime::{Inventory, News};
use crate::sources::PodSet;
use crate::sources::mirror::{self, Original};
use crate::spec::PodExt;

/// The name of the supervisor's task, which is upstream's name for its check in `/healthz`.
pub(crate) const SYNC_LOOP: &str = "syncloop";
const SWEEP_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Inputs {
    pub(crate) api_pods: watch::Receiver<PodSet>,
    pub(crate) static_pods: watch::Receiver<PodSet>,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    pub(crate) inventory: Inventory,
    pub(crate) runtime_news: mpsc::Receiver<News>,
    pub(crate) orders: mpsc::UnboundedReceiver<(String, Failure)>,
}

pub(crate) struct Supervisor {
    context: Arc<Context>,
    inputs: Inputs,
    admission: Admission,
    originals: watch::Sender<mirror::Originals>,
    /// By UID.
    entries: HashMap<String, Entry>,
    /// By UID, the pods that have no task yet.
    waiting: HashMap<String, WaitingPod>,
    tasks: JoinSet<String>,
    stopped: (
        mpsc::UnboundedSender<String>,
        mpsc::UnboundedReceiver<String>,
    ),
}

impl Supervisor {
    pub(crate) fn new(
        context: Arc<Context>,
        inputs: Inputs,
        admission: Admission,
        originals: watch::Sender<mirror::Originals>,
    ) -> Self {
        Self {
            context,
            inputs,
            admission,
            originals,
            entries: HashMap::new(),
            waiting: HashMap::new(),
            tasks: JoinSet::new(),
            stopped: mpsc::unbounded_channel(),
        }
    }

    pub(crate) async fn run(mut self, heartbeat: Heartbeat) {
        // An alert on its increase needs to have seen it at zero.
        LazyLock::force(&recovery::PANICS);
        let mut next_sweep = Instant::now();
        loop {
            let reconsider_at = self.reconcile();
            let knows_all = self.inputs.api_pods.borrow().is_complete
                && self.inputs.static_pods.borrow().is_complete;
            loop {
                let waiting = heartbeat.waiting();
                tokio::select! {
                    Some(uid) = self.stopped.1.recv() => self.pod_stopped(&uid),
                    Some((uid, failure)) = self.inputs.orders.recv() => self.fail(&uid, failure),
                    Ok(()) = self.inputs.api_pods.changed() => {}
                    Ok(()) = self.inputs.static_pods.changed() => {}
                    Ok(()) = self.inputs.node.changed() => {}
                    Some(Ok(uid)) = self.tasks.join_next() => {
                        self.entries.remove(&uid);
                        self.inputs.inventory.remove(&uid);
                    }
                    Some(news) = self.inputs.runtime_news.recv() => match news {
                        News::Listed(inventory) => {
                            self.inputs.inventory = inventory;
                            component::memory::release_free();
                        }
                        News::Changed(uid) => {
                            self.entries.get(&uid).inspect(|entry| entry.nudge.notify_one());
                            continue;
                        }
                    },
                    () = tokio::time::sleep_until(reconsider_at.unwrap_or(next_sweep)), if reconsider_at.is_some() => {}
                    () = tokio::time::sleep_until(next_sweep), if knows_all => {
                        drop(waiting);
                        self.sweep().await;
                        next_sweep = Instant::now() + SWEEP_PERIOD;
                    }
                }
                break;
            }
        }
    }

    /// Returns when to try again the pods that admission has put off.
    fn reconcile(&mut self) -> Option<Instant> {
        let api = self.inputs.api_pods.borrow_and_update().clone();
        let manifests = self.inputs.static_pods.borrow_and_update().clone();
        // After the sources were read: a pod's room is free before any pod that could follow from its end is seen.
        while let Ok(uid) = self.stopped.1.try_recv() {
            self.pod_stopped(&uid);
        }
        let wanted: BTreeMap<_, _> = api
            .pods
            .iter()
            .chain(&manifests.pods)
            .filter(|(_, pod)| !mirror::is_mirror(pod))
            .collect();
        for (uid, entry) in &mut self.entries {
            if !wanted.contains_key(uid) {
                entry.remove(api.vanished.contains(uid));
            }
        }
        self.adopt_orphans(&wanted, &api, &manifests);
        let reconsider_at = self.admit(&wanted, &api);
        for (entry, pod) in wanted
            .iter()
            .filter_map(|(uid, pod)| Some((self.entries.get(*uid)?, *pod)))
        {
            // A pod that was removed stays so. If it is back, it gets a new task once the old one has ended.
            entry.assignment.send_if_modified(|known| {
                !known.removed && update(known, self.admission.allocate(pod), published(pod, &api))
            });
        }
        self.announce_originals(&manifests);
        reconsider_at
    }

    fn fail(&mut self, uid: &str, failure: Failure) {
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.fail(failure);
        }
    }

    fn pod_stopped(&mut self, uid: &str) {
        self.admission.release(uid);
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.stage = Stage::Stopped;
        }
    }

    /// A mirror stays until its pod has stopped, so that `kubectl` does not show a pod as gone that still runs.
    /// One that is overdue makes way for its successor's.
    fn announce_originals(&self, manifests: &PodSet) {
        let mut originals = mirror::Originals {
            by_name: BTreeMap::new(),
            unreadable: manifests.unreadable.clone(),
            is_complete: manifests.is_complete,
        };
        for entry in self.entries.values() {
            let Assignment { pod, removed, .. } = &*entry.assignment.borrow();
            let is_given_up = *removed && entry.overdue_at().is_none();
            if pod.is_static() && !is_given_up {
                let original = Original {
                    pod: pod.clone(),
                    has_stopped: entry.stage == Stage::Stopped,
                };
                originals.by_name.insert(pod.full_name(), original);
            }
        }
        self.originals
            .send_if_modified(|known| std::mem::replace(known, originals) != *known);
    }

    fn spawn_wanted(&mut self, pod: Arc<Pod>, rejection: Option<Rejection>, api: &PodSet) {
        self.spawn(Assignment {
            published: published(&pod, api),
            pod,
            removed: false,
            is_forced: false,
            rejection,
            failure: None,
            pending_resize: None,
        });
    }

    fn spawn_orphan(&mut self, uid: &str, namespace: &str, name: &str) {
        tracing::info!(
            uid,
            namespace,
            name,
            "removing what is left of a pod that no source names"
        );
        let pod = Arc::new(orphan::stub(uid, namespace, name));
        self.spawn(Assignment {
            pod,
            published: None,
            removed: true,
            is_forced: false,
            rejection: None,
            failure: None,
            pending_resize: None,
        });
    }

    fn spawn(&mut self, assignment: Assignment) {
        let (uid, context) = (assignment.pod.pod_uid().to_owned(), self.context.clone());
        self.waiting.remove(&uid);
        let is_removed = assignment.removed;
        let mut entry = Entry::new(assignment);
        if is_removed {
            entry.remove(false);
        }
        let ties = Ties {
            assignment: entry.assignment.subscribe(),
            nudge: entry.nudge.clone(),
            stopped: self.stopped.0.clone(),
        };
        self.entries.insert(uid.clone(), entry);
        self.tasks.spawn(async move {
            // A new task adopts the pod just as a new daemon would.
            recovery::until_done(&uid, || task::run(context.clone(), ties.clone())).await;
            uid
        });
    }
}

fn update(
    assignment: &mut Assignment,
    (pod, pending_resize): (Arc<Pod>, Option<Rejection>),
    published: Option<Arc<Pod>>,
) -> bool {
    let is_same = Arc::ptr_eq(&pod, &assignment.pod)
        && published.as_ref().map(Arc::as_ptr) == assignment.published.as_ref().map(Arc::as_ptr)
        && pending_resize == assignment.pending_resize;
    (
        assignment.pod,
        assignment.published,
        assignment.pending_resize,
    ) = (pod, published, pending_resize);
    !is_same
}

fn published(pod: &Arc<Pod>, api: &PodSet) -> Option<Arc<Pod>> {
    if pod.is_static() {
        api.pods
            .values()
            .find(|candidate| mirror::mirrors(candidate, pod))
            .cloned()
    } else {
        Some(pod.clone())
    }
}
