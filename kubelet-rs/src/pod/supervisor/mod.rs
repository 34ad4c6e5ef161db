//! Gives every pod its task: it admits what the sources want, retires what they drop, and adopts what is left over.

mod leftovers;
mod recovery;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::service::Watchdog;
use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::task::{self, Assignment, Ties};
use super::{Context, orphan};
use crate::admission::{Admission, Decision, Rejection};
use crate::registry::Failure;
use crate::runtime::{Inventory, News};
use crate::sources::PodSet;
use crate::sources::mirror::{self, Original};
use crate::spec::PodExt;

const SWEEP_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Inputs {
    pub(crate) api_pods: watch::Receiver<PodSet>,
    pub(crate) static_pods: watch::Receiver<PodSet>,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    pub(crate) inventory: Inventory,
    pub(crate) runtime_news: mpsc::Receiver<News>,
    pub(crate) orders: mpsc::UnboundedReceiver<(String, Failure)>,
}

struct Entry {
    assignment: watch::Sender<Assignment>,
    nudge: Arc<Notify>,
    has_stopped: bool,
}

pub(crate) struct Supervisor {
    context: Arc<Context>,
    inputs: Inputs,
    admission: Admission,
    originals: watch::Sender<mirror::Originals>,
    /// By UID.
    entries: HashMap<String, Entry>,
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
            tasks: JoinSet::new(),
            stopped: mpsc::unbounded_channel(),
        }
    }

    pub(crate) async fn run(mut self, mut watchdog: Watchdog) {
        // An alert on its increase needs to have seen it at zero.
        LazyLock::force(&recovery::PANICS);
        let mut next_sweep = Instant::now();
        loop {
            let reconsider_at = self.reconcile();
            let knows_all = self.inputs.api_pods.borrow().is_complete
                && self.inputs.static_pods.borrow().is_complete;
            loop {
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
                        self.sweep().await;
                        next_sweep = Instant::now() + SWEEP_PERIOD;
                    }
                    () = watchdog.feed() => continue,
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
        for (_, entry) in self
            .entries
            .iter()
            .filter(|(uid, _)| !wanted.contains_key(uid))
        {
            entry
                .assignment
                .send_if_modified(|assignment| !std::mem::replace(&mut assignment.removed, true));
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

    fn admit(&mut self, wanted: &BTreeMap<&String, &Arc<Pod>>, api: &PodSet) -> Option<Instant> {
        let node = self.inputs.node.borrow_and_update().clone();
        let was_admitted = |pod: &Pod| {
            pod.pod_status().start_time.is_some()
                || self.inputs.inventory.contains_key(pod.pod_uid())
        };
        let new = wanted
            .iter()
            .filter(|(uid, _)| !self.entries.contains_key(**uid));
        let mut new: Vec<_> = new
            .map(|(_, pod)| (was_admitted(pod), Arc::clone(pod)))
            .collect();
        new.sort_by_key(|(was_admitted, pod)| {
            (!was_admitted, pod.metadata.creation_timestamp.clone())
        });
        self.admission
            .forget_all_but(|uid| wanted.contains_key(&uid.to_owned()));

        let mut reconsider_at = None;
        for (was_admitted, pod) in new {
            if was_admitted || pod.has_finished() || pod.metadata.deletion_timestamp.is_some() {
                let granted = self.admission.readmit(&pod);
                self.spawn_wanted(granted, None, api);
                continue;
            } else if self.has_running_namesake(&pod) {
                continue;
            }
            let is_leaving =
                |assignment: &Assignment| assignment.removed || assignment.failure.is_some();
            let room_is_coming = self
                .entries
                .values()
                .any(|entry| !entry.has_stopped && is_leaving(&entry.assignment.borrow()));
            match self.admission.consider(
                &pod,
                node.as_deref(),
                &self.context.facts(),
                room_is_coming,
            ) {
                Decision::Preempt(victims) => {
                    victims.iter().for_each(|uid| self.fail(uid, preemption()))
                }
                Decision::Admit => self.spawn_wanted(pod, None, api),
                Decision::Reject(rejection) => self.spawn_wanted(pod, Some(rejection), api),
                Decision::Wait(until) => {
                    reconsider_at = reconsider_at.into_iter().chain(until).min()
                }
            }
        }
        reconsider_at
    }

    fn has_running_namesake(&self, pod: &Pod) -> bool {
        self.entries
            .values()
            .filter(|entry| !entry.has_stopped)
            .any(|entry| {
                let other = &entry.assignment.borrow().pod;
                other.pod_name() == pod.pod_name() && other.pod_namespace() == pod.pod_namespace()
            })
    }

    fn fail(&self, uid: &str, failure: Failure) {
        if let Some(entry) = self.entries.get(uid) {
            entry
                .assignment
                .send_modify(|assignment| assignment.failure = Some(failure));
        }
    }

    fn pod_stopped(&mut self, uid: &str) {
        self.admission.release(uid);
        if let Some(entry) = self.entries.get_mut(uid) {
            entry.has_stopped = true;
        }
    }

    /// A mirror stays until its pod has stopped, so that `kubectl` does not show a pod as gone that still runs.
    fn announce_originals(&self, manifests: &PodSet) {
        let original = |entry: &Entry| {
            let Assignment { pod, removed, .. } = &*entry.assignment.borrow();
            (pod.is_static() && !(*removed && entry.has_stopped)).then(|| {
                (
                    pod.full_name(),
                    Original {
                        pod: pod.clone(),
                        has_stopped: entry.has_stopped,
                    },
                )
            })
        };
        let originals = mirror::Originals {
            by_name: self.entries.values().filter_map(original).collect(),
            is_complete: manifests.is_complete,
        };
        self.originals
            .send_if_modified(|known| std::mem::replace(known, originals) != *known);
    }

    fn spawn_wanted(&mut self, pod: Arc<Pod>, rejection: Option<Rejection>, api: &PodSet) {
        self.spawn(Assignment {
            published: published(&pod, api),
            pod,
            removed: false,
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
            rejection: None,
            failure: None,
            pending_resize: None,
        });
    }

    fn spawn(&mut self, assignment: Assignment) {
        let (uid, context) = (assignment.pod.pod_uid().to_owned(), self.context.clone());
        let entry = Entry {
            assignment: watch::Sender::new(assignment),
            nudge: Arc::default(),
            has_stopped: false,
        };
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

fn preemption() -> Failure {
    Failure {
        reason: "Preempting",
        message: "Preempted in order to admit critical pod".to_owned(),
        grace_seconds: None,
        is_disruption: true,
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
