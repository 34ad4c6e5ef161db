//! The task that owns one pod: it observes, plans and acts until the pod has stopped, and then takes it down.

mod activities;
mod publish;
mod reading;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Notify, mpsc, watch};

use self::activities::Activities;
use self::publish::Publisher;
use self::reading::READ_RETRIES;
use super::plan::plan;
use super::state::{Cause, PodState};
use super::work::Worker;
use super::{Context, orphan};
use crate::admission::Rejection;
use crate::registry::Failure;
use crate::sources::inputs::PodInputs;
use crate::spec::PodExt;

/// In a debug build only, it makes its pod's task panic, so that the recovery can be tested.
const PANIC_ANNOTATION: &str = "debug.kubelet-rs/panic";

/// What the supervisor tells a task.
#[derive(Clone)]
pub(super) struct Assignment {
    /// With no spec if the pod is an orphan.
    pub(super) pod: Arc<Pod>,
    /// The object that its status goes to: the pod itself, or a static pod's mirror.
    pub(super) published: Option<Arc<Pod>>,
    /// Its source no longer has it.
    pub(super) removed: bool,
    /// It was deleted with no grace period.
    pub(super) is_forced: bool,
    pub(super) rejection: Option<Rejection>,
    pub(super) failure: Option<Failure>,
    /// Why `pod` has other resources than its source asks for.
    pub(super) pending_resize: Option<Rejection>,
}

/// A task's ties to the supervisor.
#[derive(Clone)]
pub(super) struct Ties {
    pub(super) assignment: watch::Receiver<Assignment>,
    /// The runtime has news of this pod.
    pub(super) nudge: Arc<Notify>,
    /// Takes the pod's UID once nothing of it runs.
    pub(super) stopped: mpsc::UnboundedSender<String>,
}

pub(super) async fn run(context: Arc<Context>, ties: Ties) {
    let mut task = Box::pin(Task::new(context, ties)).await;
    task.drive().await;
    task.finish().await;
}

struct Task {
    context: Arc<Context>,
    ties: Ties,
    state: PodState,
    activities: Activities,
    publisher: Publisher,
    inputs: Arc<PodInputs>,
    /// How many of the pod's containers `inputs` keeps objects for.
    containers_with_inputs: usize,
    /// A static pod that was running before us learns of its published status only when its mirror is listed.
    awaits_mirror: bool,
}

impl Task {
    async fn new(context: Arc<Context>, ties: Ties) -> Self {
        let mut pod = ties.assignment.borrow().pod.clone();
        let observed = Arc::new(reading::first(&context, &pod).await);
        let is_orphan = pod.spec.is_none();
        if is_orphan {
            pod = Arc::new(orphan::reconstruct(&pod, &observed));
        }
        let longest_back_off = context
            .config
            .max_container_restart_period
            .try_into()
            .unwrap_or_default();
        let mut task = Self {
            awaits_mirror: pod.is_static() && !observed.instances.is_empty(),
            publisher: Publisher::new(context.clone(), pod.pod_uid(), is_orphan),
            inputs: Arc::new(no_inputs(&context, &pod)),
            containers_with_inputs: 0,
            state: PodState::new(pod, observed, longest_back_off, context.clock.now()),
            activities: Activities::new(),
            context,
            ties,
        };
        task.follow_assignment();
        task
    }

    async fn drive(&mut self) {
        let mut facts = self.context.facts.clone();
        let mut read_retries = READ_RETRIES;
        loop {
            let mut wake = None;
            if self.state.stale {
                match self.read_runtime().await {
                    Ok(observed) => {
                        self.state
                            .observe(Arc::new(observed), self.context.clock.now());
                        read_retries.reset();
                    }
                    Err(_) => wake = Some(read_retries.next_pause()),
                }
            }
            let now = self.context.clock.now();
            self.state.network_ready = facts.borrow_and_update().runtime.network_problem.is_none();
            self.state.advance(now);
            if self.state.stopped {
                return;
            }
            if self.publisher.is_removed && !self.state.stale && self.state.is_quiet() {
                // As upstream. A sandbox that cannot be stopped must not keep them from the pod's successor.
                self.context.devices.release(self.state.pod.pod_uid()).await;
            }
            let worker = self.publish(now);
            let plan = plan(&self.state, now);
            for action in plan.actions {
                self.activities.perform(&action, &self.state, &worker);
                self.state.begin(&action);
            }
            self.activities.follow(&self.state, &worker);
            let wake = wake.or(plan.wake.map(|time| self.context.clock.until(time)));

            tokio::select! {
                news = self.activities.news() => {
                    self.activities.apply(news, &mut self.state, self.context.clock.now());
                }
                Ok(()) = self.ties.assignment.changed() => self.follow_assignment(),
                () = self.ties.nudge.notified() => self.state.stale = true,
                Ok(()) = facts.changed() => {}
                () = tokio::time::sleep(wake.unwrap_or_default()), if wake.is_some() => {}
            }
        }
    }

    async fn finish(mut self) {
        self.context.devices.release(self.state.pod.pod_uid()).await;
        // Before the status, so that the scheduler never fills room that admission still counts as taken.
        self.ties
            .stopped
            .send(self.state.pod.pod_uid().to_owned())
            .ok();
        let worker = self.publish(self.context.clock.now());
        self.activities.stop().await;
        Box::pin(worker.release()).await;
        self.publisher.mark_released();
        loop {
            self.follow_assignment();
            if self.ties.assignment.borrow().removed {
                break;
            }
            self.publish(self.context.clock.now());
            if self.ties.assignment.changed().await.is_err() {
                return;
            }
        }
        drop(self.publisher);
        Box::pin(worker.purge()).await;
    }

    fn follow_assignment(&mut self) {
        let assignment = self.ties.assignment.borrow_and_update().clone();

        let Assignment {
            pod,
            published,
            removed,
            is_forced,
            rejection,
            failure,
            pending_resize,
        } = assignment;
        debug_assert!(
            !pod.metadata
                .annotations
                .iter()
                .any(|all| all.contains_key(PANIC_ANNOTATION))
        );
        let (state, now) = (&mut self.state, self.context.clock.now());
        if pod.spec.is_some() && !Arc::ptr_eq(&pod, &state.pod) {
            state.update_pod(pod, now);
        }
        if let Some(mirror) = published
            .as_ref()
            .filter(|mirror| self.awaits_mirror && !mirror.has_finished())
        {
            self.awaits_mirror = false;
            if mirror.pod_status().container_statuses.is_some() {
                state.adopt(mirror.pod_status(), now);
                self.activities.restart_probes();
            }
        }
        state.pending_resize = pending_resize;
        if let Some(rejection) = rejection {
            state.end(Cause::Rejected(rejection), 0, now);
        }
        if let Some(failure) = failure {
            state.fail(failure, now);
        }
        if removed {
            let grace = if is_forced {
                0
            } else {
                state.pod.grace_seconds()
            };
            state.end(Cause::Over, grace, now);
        }
        // A manifest that is put back finds the same mirror, which could not leave a terminal phase.
        self.publisher.published = published.filter(|_| !removed);
        self.publisher.is_removed = removed;
    }

    /// A pod can gain ephemeral containers, and one that is ending starts none.
    fn follow_inputs(&mut self) {
        let (pod, is_ending) = (&self.state.pod, self.state.ending.is_some());
        let count = if is_ending { 0 } else { self.state.slots.len() };
        if std::mem::replace(&mut self.containers_with_inputs, count) == count {
            return;
        }
        let mut inputs = no_inputs(&self.context, pod);
        if !is_ending {
            inputs = inputs.keeping(pod, self.state.slots.iter().map(|slot| &*slot.spec));
        }
        self.inputs = Arc::new(inputs);
    }

    fn publish(&mut self, now: Timestamp) -> Worker {
        self.follow_inputs();
        Worker {
            pod: self.publisher.publish(&mut self.state, now),
            context: self.context.clone(),
            inputs: self.inputs.clone(),
        }
    }
}

fn no_inputs(context: &Context, pod: &Pod) -> PodInputs {
    PodInputs::new(context.objects.clone(), context.services.clone(), pod)
}
