//! The task that owns one pod, like upstream's pod worker. It observes, plans and acts until the pod has terminated,
//! and then cleans up after it.

mod background;
mod observe;
mod publish;
mod update;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{FusedFuture, FutureExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;

use self::background::BackgroundWork;
use self::observe::{OBSERVE_BACKOFF, first_observation};
use self::publish::StatusPublisher;
pub(super) use self::update::{PodUpdate, SourceState, SupervisorChannels};
use super::context::PodContext;
use super::executor::{EarlyPulls, Executor};
use super::plan::plan;
use super::state::{CrashBackoffLimits, PodState, TerminationCause};
use super::{counters, orphan};
use crate::runtime::{self, RuntimePodStatus};
use crate::sources::inputs::PodInputs;
use crate::spec::PodExt;
use crate::traces::Span;

/// In a debug build, this annotation makes the pod's task panic, so that the recovery can be tested.
const PANIC_ANNOTATION: &str = "debug.kubelet-rs/panic";
/// How long probe results and pod updates wait for a read of the runtime, so that the status has fresh data.
const FRESH_OBSERVATION_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn run(context: Arc<PodContext>, supervisor: SupervisorChannels) {
    // The brief steps are boxed, so that a running pod does not hold their memory.
    let mut task = Box::pin(PodTask::new(context, supervisor)).await;
    task.sync_until_terminated().await;
    Box::pin(task.clean_up()).await;
}

struct PodTask {
    context: Arc<PodContext>,
    supervisor: SupervisorChannels,
    state: PodState,
    background: BackgroundWork,
    publisher: StatusPublisher,
    /// The ConfigMaps, Secrets and other API objects that the containers need to start.
    inputs: Arc<PodInputs>,
    /// How many of the pod's containers `inputs` keeps objects for.
    containers_with_inputs: usize,
    early_pulls: EarlyPulls,
    /// A static pod that was already running can adopt its published status only once its mirror pod is listed.
    awaits_mirror_pod: bool,
}

impl PodTask {
    async fn new(context: Arc<PodContext>, supervisor: SupervisorChannels) -> Self {
        let mut pod = supervisor.updates.borrow().pod.clone();
        let is_orphan = supervisor.updates.borrow().source_state == SourceState::Orphaned;
        let is_new = !is_orphan && pod.pod_status().start_time.is_none();
        let mut start_span = Span::default();
        if is_new {
            counters::count_new_pod(&pod, context.clock.now());
            start_span = span_of_start(&pod);
        }
        let runtime_status = Arc::new(first_observation(&context, &pod, is_new).await);
        if is_orphan {
            pod = Arc::new(orphan::reconstruct(&pod, &runtime_status));
        }
        let crash_backoff = CrashBackoffLimits::from_config(&context.config);
        let mut task = Self {
            awaits_mirror_pod: pod.is_static() && !runtime_status.containers.is_empty(),
            publisher: StatusPublisher::new(context.clone(), &pod),
            inputs: Arc::new(empty_inputs(&context, &pod)),
            containers_with_inputs: 0,
            early_pulls: EarlyPulls::default(),
            state: PodState::new(pod, runtime_status, crash_backoff, context.clock.now()),
            background: BackgroundWork::new(start_span),
            context,
            supervisor,
        };
        task.apply_update();
        task
    }

    async fn sync_until_terminated(&mut self) {
        let mut node_state = self.context.node_state.clone();
        let mut devices = self.context.devices.subscribe();
        let mut dra_drivers = self.context.dra.subscribe();
        let mut observe_backoff = OBSERVE_BACKOFF;
        loop {
            let mut retry_delay = None;
            if self.state.is_stale() {
                match Box::pin(self.observe()).await {
                    Ok(runtime_status) => {
                        self.state
                            .observe(Arc::new(runtime_status), self.context.clock.now());
                        observe_backoff.reset();
                    }
                    Err(_) => retry_delay = Some(observe_backoff.next_delay()),
                }
            }
            let now = self.context.clock.now();
            let network_ready = node_state
                .borrow_and_update()
                .runtime
                .network_error
                .is_none();
            self.state.set_network_ready(network_ready);
            self.state.advance(now);
            if self.state.is_terminated() {
                return;
            }
            if self.publisher.source_is_gone() && !self.state.is_stale() && self.state.is_idle() {
                // As upstream: a sandbox that cannot be stopped must not keep the devices from the next pod.
                self.context.allocator.release(&self.state.pod().pod_uid());
                self.context
                    .devices
                    .release(&self.state.pod().pod_uid())
                    .await;
            }
            let executor = self.publish(now);
            if self.publisher.source_is_gone() && self.state.is_stuck_stopping_sandbox() {
                self.background.unprepare_claims_early(&executor);
            }
            let plan = plan(&self.state, now);
            for action in plan.actions {
                self.background
                    .spawn_action(&action, &self.state, &executor);
                self.state.action_began(&action);
            }
            self.background.reconcile(&self.state, &executor);
            let sleep = retry_delay.or(plan.replan_at.map(|time| self.context.clock.until(time)));
            let has_devices = self
                .context
                .devices
                .has_devices(&self.state.pod().pod_uid());
            let has_claims = self.context.dra.has_claims(&self.state.pod().pod_uid());

            tokio::select! {
                event = self.background.next_event() => {
                    self.background.apply(event, &mut self.state, self.context.clock.now());
                }
                Ok(()) = self.supervisor.updates.changed() => self.apply_update(),
                () = self.supervisor.resync.notified() => self.state.mark_stale(),
                Ok(()) = node_state.changed() => {}
                Ok(()) = devices.changed(), if has_devices => {}
                Ok(()) = dra_drivers.changed(), if has_claims => {}
                () = tokio::time::sleep(sleep.unwrap_or_default()), if sleep.is_some() => {}
            }
        }
    }

    /// Reads the pod from the runtime.
    ///
    /// If that is slow, probe results and pod updates are published meanwhile. Finished actions have to wait, since
    /// this read may have begun before they took effect.
    async fn observe(&mut self) -> Result<RuntimePodStatus, runtime::Error> {
        let context = self.context.clone();
        let pod = self.state.pod().clone();
        let previous = self.state.runtime_status().clone();
        let uid = pod.pod_uid();
        let mut read = pin!(context.runtime.pod_status(&uid, &previous));
        if let Ok(outcome) = timeout(FRESH_OBSERVATION_TIMEOUT, &mut read).await {
            return outcome;
        }
        loop {
            tokio::select! {
                biased;
                outcome = &mut read => return outcome,
                Some(event) = self.background.next_probe_event() => {
                    self.background.apply(event, &mut self.state, context.clock.now());
                }
                Ok(()) = self.supervisor.updates.changed() => self.apply_update(),
            }
            let executor = self.publish(context.clock.now());
            self.background.reconcile(&self.state, &executor);
        }
    }

    /// Releases the terminated pod's resources at once, and removes the rest when the pod is gone from its source.
    async fn clean_up(mut self) {
        self.context.allocator.release(&self.state.pod().pod_uid());
        self.context
            .devices
            .release(&self.state.pod().pod_uid())
            .await;
        // Admission must release the allocation before the scheduler sees the terminal phase and sends another pod.
        let uid = self.state.pod().pod_uid();
        self.supervisor.terminated.send(uid).ok();
        let executor = self.publish(self.context.clock.now());
        self.background.shut_down().await;
        self.release(&executor).await;
        loop {
            self.apply_update();
            if self.supervisor.updates.borrow().source_state.is_gone() {
                break;
            }
            self.publish(self.context.clock.now());
            if self.supervisor.updates.changed().await.is_err() {
                return;
            }
        }
        // This removes the pod's snapshot, so that nothing reads the pod while its files go.
        drop(self.publisher);
        let keeps_logs = self.supervisor.updates.borrow().is_back;
        Box::pin(executor.remove_pod(keeps_logs)).await;
    }

    /// Releases the pod's volumes and cgroup, and its claims. A driver that is away holds up only the claims.
    async fn release(&mut self, executor: &Executor) {
        let mut resources = Box::pin(executor.release_resources().fuse());
        let mut claims = Box::pin(executor.unprepare_claims().fuse());
        while !(resources.is_terminated() && claims.is_terminated()) {
            tokio::select! {
                () = &mut resources => self.publisher.mark_released(),
                () = &mut claims => {}
                Ok(()) = self.supervisor.updates.changed() => {}
            }
            self.apply_update();
            self.publish(self.context.clock.now());
        }
    }

    fn apply_update(&mut self) {
        let PodUpdate {
            pod,
            api_object,
            source_state,
            rejection,
            kill_request,
            pending_resize,
            is_back: _,
        } = self.supervisor.updates.borrow_and_update().clone();
        debug_assert!(pod.annotation(PANIC_ANNOTATION).is_none());
        let now = self.context.clock.now();
        let state = &mut self.state;
        if source_state != SourceState::Orphaned && !Arc::ptr_eq(&pod, state.pod()) {
            state.update_pod(pod, now);
        }
        if self.awaits_mirror_pod
            && let Some(mirror) = &api_object
            && !mirror.is_terminal()
        {
            self.awaits_mirror_pod = false;
            if mirror.pod_status().container_statuses.is_some() {
                state.adopt(mirror.pod_status(), now);
                self.background.restart_probers();
            }
        }
        state.set_pending_resize(pending_resize);
        if let Some(rejection) = rejection {
            state.terminate(TerminationCause::Rejected(rejection), 0, now);
        }
        if let Some(failure) = kill_request {
            state.kill(failure, now);
        }
        let grace_seconds = match source_state {
            SourceState::Listed => None,
            SourceState::Removed | SourceState::Orphaned => {
                Some(state.pod().termination_grace_period_seconds())
            }
            SourceState::ForceDeleted => Some(0),
        };
        if let Some(grace_seconds) = grace_seconds {
            state.terminate(TerminationCause::DeletedOrCompleted, grace_seconds, now);
        }
        self.publisher.set_source(source_state, api_object);
    }

    /// Adds the inputs of new ephemeral containers, and drops all inputs once the pod is terminating.
    fn update_inputs(&mut self) {
        let pod = self.state.pod();
        let containers = self.state.containers();
        let is_active = self.state.is_active();
        let count = if is_active { containers.len() } else { 0 };
        if self.containers_with_inputs == count {
            return;
        }
        let mut inputs = empty_inputs(&self.context, pod);
        if is_active {
            inputs = inputs.with_watches(pod, containers.iter().map(|container| &*container.spec));
        }
        self.inputs = Arc::new(inputs);
        self.containers_with_inputs = count;
    }

    /// Publishes the status, and returns an executor for the pod with that status.
    fn publish(&mut self, now: Timestamp) -> Executor {
        self.update_inputs();
        Executor {
            pod: self.publisher.publish(&mut self.state, now),
            context: self.context.clone(),
            inputs: self.inputs.clone(),
            early_pulls: self.early_pulls.clone(),
        }
    }
}

fn empty_inputs(context: &PodContext, pod: &Pod) -> PodInputs {
    PodInputs::new(context.objects.clone(), context.services.clone(), pod)
}

fn span_of_start(pod: &Pod) -> Span {
    Span::root("startPod")
        .with("k8s.namespace.name", pod.pod_namespace())
        .with("k8s.pod.name", pod.pod_name())
        .with("k8s.pod.uid", &pod.pod_uid())
}
