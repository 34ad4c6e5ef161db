//! The work that runs beside a pod's task (actions, probes and volume mounts), and the events that it sends back.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::select_all;
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::ids::ContainerId;
use crate::metrics::POD_WORKER_DURATION;
use crate::pod::action::{Action, OperationOutcome, RuntimeOperation, StopOptions};
use crate::pod::executor::{EphemeralTarget, Executor, StartOutcome, StartRequest, images_to_pull};
use crate::pod::state::{ContainerRecord, PodState};
use crate::probes::{ProbeUpdate, Prober};
use crate::runtime::{ContainerInstance, Urgency};
use crate::spec::{PodExt, target_container_name};
use crate::traces::Span;
use crate::volumes::PodVolumes;

pub(super) enum WorkEvent {
    VolumesReady,
    OperationEnded {
        operation: RuntimeOperation,
        outcome: OperationOutcome,
    },
    StartEnded {
        name: String,
        outcome: StartOutcome,
    },
    StopEnded {
        container_id: ContainerId,
    },
    /// Something that a failed start needs, such as a ConfigMap or an image, has changed.
    StartInputChanged,
    Probed {
        container_id: ContainerId,
        result: ProbeUpdate,
    },
    ProberEnded,
    ClaimsUnprepared,
    EarlyPullEnded,
}

/// A prober is replaced when any of these fields changes.
#[derive(PartialEq, Eq, Hash)]
struct ProberKey {
    container_id: ContainerId,
    is_stopping: bool,
    pod_ip: Option<String>,
}

struct ManagedVolumes {
    volumes: PodVolumes,
    /// Gives the volumes each new version of the pod, which downward API volumes show.
    pod: watch::Sender<Arc<Pod>>,
}

pub(super) struct BackgroundWork {
    tasks: JoinSet<WorkEvent>,
    /// Cancelled when the pod begins to terminate.
    terminating: CancellationToken,
    /// Cancels the starts in progress, by container name.
    starts: HashMap<String, CancellationToken>,
    /// The tasks that wait for the inputs of a failed start to change, by container name.
    retry_triggers: HashMap<String, AbortHandle>,
    /// Updates the stops in progress, by container ID.
    stops: HashMap<ContainerId, watch::Sender<StopOptions>>,
    /// By image. One that has ended stays, so that it is not begun again.
    early_pulls: HashMap<String, AbortHandle>,
    probers: HashMap<ProberKey, AbortHandle>,
    /// The events are boxed, since the channel allocates room for 32 of them at a time.
    probe_sender: mpsc::UnboundedSender<Box<WorkEvent>>,
    probe_events: mpsc::UnboundedReceiver<Box<WorkEvent>>,
    volumes: Option<ManagedVolumes>,
    /// Separate from `tasks`, since an unmount must be awaited and not aborted.
    stuck_sandbox_unmount: JoinSet<()>,
    is_unpreparing_early: bool,
    /// The span of the pod's start, until the pod is ready or ends.
    start_span: Span,
}

impl BackgroundWork {
    pub(super) fn new(start_span: Span) -> Self {
        let (probe_sender, probe_events) = mpsc::unbounded_channel();
        Self {
            tasks: JoinSet::new(),
            terminating: CancellationToken::new(),
            starts: HashMap::new(),
            retry_triggers: HashMap::new(),
            stops: HashMap::new(),
            early_pulls: HashMap::new(),
            probers: HashMap::new(),
            probe_sender,
            probe_events,
            volumes: None,
            stuck_sandbox_unmount: JoinSet::new(),
            is_unpreparing_early: false,
            start_span,
        }
    }

    /// Runs `work` on a task of its own, in the pod's span.
    fn spawn(&mut self, work: impl Future<Output = WorkEvent> + Send + 'static) -> AbortHandle {
        self.tasks.spawn(work.in_current_span())
    }

    /// Call this before [`PodState::action_began`], since it reads the state as it was before the action.
    pub(super) fn spawn_action(&mut self, action: &Action, state: &PodState, executor: &Executor) {
        let executor = executor.clone();
        match action.clone() {
            Action::Operation(operation) => self.spawn_operation(operation, state, executor),
            Action::StartContainer {
                name,
                restart_count,
                next_crash_backoff,
            } => self.spawn_start(name, restart_count, next_crash_backoff, state, executor),
            Action::CancelStart { name } => {
                if let Some(start) = self.starts.get(&name) {
                    start.cancel();
                }
            }
            Action::StopContainer {
                instance,
                options,
                message,
            } => match self.stops.get(&instance.id) {
                Some(in_progress) => in_progress.send_modify(|known| *known = options),
                None => self.spawn_stop(instance, options, message, state, executor),
            },
        }
    }

    fn spawn_operation(
        &mut self,
        operation: RuntimeOperation,
        state: &PodState,
        executor: Executor,
    ) {
        let runtime_status = state.runtime_status().clone();
        let resize = state.resize();
        let terminating = self.terminating.clone();
        let span = match operation {
            RuntimeOperation::CreateSandbox => self.start_span.child("createSandbox"),
            _ => Span::default(),
        };
        self.spawn(span.within(async move {
            let _timer = POD_WORKER_DURATION
                .with_label_values(&["sync"])
                .start_timer();
            let outcome = executor
                .run_operation(&operation, &runtime_status, &resize, &terminating)
                .await;
            WorkEvent::OperationEnded { operation, outcome }
        }));
    }

    fn spawn_start(
        &mut self,
        name: String,
        restart_count: u32,
        next_crash_backoff: SignedDuration,
        state: &PodState,
        executor: Executor,
    ) {
        let (Some(container), Some(sandbox), Some(managed)) =
            (state.container(&name), state.ready_sandbox(), &self.volumes)
        else {
            unreachable!("a start is planned only when the pod has its volumes and a sandbox");
        };
        let target = target_container_name(state.pod(), &name).map(|target| EphemeralTarget {
            name: target.to_owned(),
            container_id: state
                .container(target)
                .and_then(|target| target.latest.as_ref())
                .map(|instance| instance.id.clone()),
        });
        let request = StartRequest {
            container: container.spec.clone(),
            sandbox: sandbox.clone(),
            restart_count,
            backoff_seconds: next_crash_backoff.as_secs(),
            all_restarted_at: state.all_restarted_at(),
            target,
            volumes: managed.volumes.clone(),
        };
        let cancel = self.starts.entry(name.clone()).or_default().clone();
        let span = self.start_span.child("startContainer");
        self.spawn(span.with("k8s.container.name", &name).within(async move {
            let _timer = POD_WORKER_DURATION
                .with_label_values(&["create"])
                .start_timer();
            let outcome = executor.start_container(request, cancel).await;
            WorkEvent::StartEnded { name, outcome }
        }));
    }

    fn spawn_stop(
        &mut self,
        instance: Arc<ContainerInstance>,
        options: StopOptions,
        message: String,
        state: &PodState,
        executor: Executor,
    ) {
        // A retry does not run the `preStop` hook again, and `RestartAllContainers` runs none.
        let is_retry = state.stop_of(&instance.id).is_some();
        let spec_for_hook = state
            .container(&instance.name)
            .filter(|container| !is_retry && !container.is_superseded)
            .map(|container| container.spec.clone());
        let (sender, options) = watch::channel(options);
        self.stops.insert(instance.id.clone(), sender);
        self.spawn(async move {
            executor
                .stop_container(&instance, spec_for_hook, message, options)
                .await;
            WorkEvent::StopEnded {
                container_id: instance.id.clone(),
            }
        });
    }

    /// Starts and stops volume mounts, early pulls and probers to match the state.
    pub(super) fn reconcile(&mut self, state: &PodState, executor: &Executor) {
        if !state.is_active() {
            self.terminating.cancel();
        }
        if !state.is_active() || executor.pod.is_ready() {
            self.start_span = Span::default();
        }
        if state.is_stuck_stopping_sandbox() && self.stuck_sandbox_unmount.is_empty() {
            self.unmount_early(executor.clone());
        }
        self.reconcile_volumes(state, executor);
        self.reconcile_early_pulls(state, executor);
        self.reconcile_probers(state, executor);
    }

    fn reconcile_early_pulls(&mut self, state: &PodState, executor: &Executor) {
        let mut unwanted = std::mem::take(&mut self.early_pulls);
        let since = Instant::now();
        let containers = state.containers().iter();
        let unstarted = containers.filter(|one| state.is_active() && one.latest.is_none());
        let images = unstarted.flat_map(|container| images_to_pull(state.pod(), &container.spec));
        for (position, image) in images.unique().enumerate() {
            let pull = unwanted.remove(image).unwrap_or_else(|| {
                let executor = executor.clone();
                let image = image.to_owned();
                let span = self.start_span.child("pullImageEarly");
                self.spawn(
                    span.with("container.image.name", &image)
                        .within(async move {
                            let urgency = Urgency::Early { since, position };
                            executor.pull_early(&image, urgency).await;
                            WorkEvent::EarlyPullEnded
                        }),
                )
            });
            self.early_pulls.insert(image.to_owned(), pull);
        }
        unwanted.values().for_each(AbortHandle::abort);
    }

    fn reconcile_volumes(&mut self, state: &PodState, executor: &Executor) {
        if let Some(managed) = &self.volumes {
            managed.pod.send_if_modified(|known| {
                let has_changed = !Arc::ptr_eq(known, &executor.pod);
                *known = executor.pod.clone();
                has_changed
            });
        } else if state.is_active() {
            let pod = watch::Sender::new(executor.pod.clone());
            let volumes = executor.context.volumes.mount_pod_volumes(pod.subscribe());
            self.volumes = Some(ManagedVolumes {
                volumes: volumes.clone(),
                pod,
            });
            self.spawn(self.start_span.child("mountVolumes").within(async move {
                volumes.wait_until_all_mounted().await;
                WorkEvent::VolumesReady
            }));
        }
    }

    fn reconcile_probers(&mut self, state: &PodState, executor: &Executor) {
        let mut unwanted = std::mem::take(&mut self.probers);
        let containers = state.containers().iter();
        for container in containers.filter(|container| Prober::has_probes(&container.spec)) {
            let Some(instance) = container.running() else {
                continue;
            };
            let is_stopping = !state.is_active() || container.kill.is_some();
            let key = ProberKey {
                container_id: instance.id.clone(),
                is_stopping,
                pod_ip: executor.pod.pod_status().pod_ip.clone(),
            };
            let prober = unwanted
                .remove(&key)
                .unwrap_or_else(|| self.spawn_prober(container, instance, is_stopping, executor));
            self.probers.insert(key, prober);
        }
        unwanted.values().for_each(AbortHandle::abort);
    }

    fn spawn_prober(
        &mut self,
        container: &ContainerRecord,
        instance: &ContainerInstance,
        is_stopping: bool,
        executor: &Executor,
    ) -> AbortHandle {
        let prober = Prober {
            target: executor.probe_target(&container.spec, &instance.id),
            clock: executor.context.clock.clone(),
            started_at: instance.started_at,
            initial_status: container.health.unwrap_or_default(),
            is_stopping,
        };
        let container_id = instance.id.clone();
        let sender = self.probe_sender.clone();
        let send_result = move |result| {
            let event = WorkEvent::Probed {
                container_id: container_id.clone(),
                result,
            };
            sender.send(Box::new(event)).ok();
        };
        self.spawn(async move {
            prober.run(send_result).await;
            WorkEvent::ProberEnded
        })
    }

    /// Unmounts the volumes while the sandbox cannot be stopped. A sandbox uses no volume, and another pod may be
    /// waiting for one that is `ReadWriteOncePod`.
    fn unmount_early(&mut self, executor: Executor) {
        let managed = self.volumes.take();
        let unmount = async move {
            if let Some(managed) = managed {
                managed.volumes.stop().await;
            }
            executor.unmount_volumes().await;
        };
        self.stuck_sandbox_unmount.spawn(unmount.in_current_span());
    }

    /// For a pod that is gone while its sandbox cannot be stopped: the control plane has freed its claims already.
    pub(super) fn unprepare_claims_early(&mut self, executor: &Executor) {
        if std::mem::replace(&mut self.is_unpreparing_early, true) {
            return;
        }
        let executor = executor.clone();
        self.spawn(async move {
            executor.unprepare_claims().await;
            WorkEvent::ClaimsUnprepared
        });
    }

    /// Aborts all probers. The next [`Self::reconcile`] starts new ones from the state's probe results.
    pub(super) fn restart_probers(&mut self) {
        self.probers.drain().for_each(|(_, prober)| prober.abort());
    }

    /// Cancel-safe.
    pub(super) async fn next_probe_event(&mut self) -> Option<WorkEvent> {
        self.probe_events.recv().await.map(|event| *event)
    }

    /// Cancel-safe. A panic in any background task is resumed here, in the pod's task.
    pub(super) async fn next_event(&mut self) -> WorkEvent {
        loop {
            tokio::select! {
                Some(event) = self.probe_events.recv() => return *event,
                Some(joined) = self.tasks.join_next() => match joined {
                    Ok(event) => return event,
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_aborted) => {}
                },
            }
        }
    }

    pub(super) fn apply(&mut self, event: WorkEvent, state: &mut PodState, now: Timestamp) {
        match event {
            WorkEvent::VolumesReady => state.mark_volumes_ready(),
            WorkEvent::OperationEnded { operation, outcome } => {
                state.operation_ended(&operation, outcome, now)
            }
            WorkEvent::StartEnded { name, outcome } => self.start_ended(name, outcome, state, now),
            WorkEvent::StopEnded { container_id } => {
                self.stops.remove(&container_id);
                state.stop_ended(&container_id, now);
            }
            WorkEvent::StartInputChanged => state.retry_failed_starts(now),
            WorkEvent::Probed {
                container_id,
                result,
            } => match result {
                ProbeUpdate::Status(health) => state.set_health(&container_id, health),
                ProbeUpdate::Failed {
                    kind,
                    grace_period_seconds,
                } => state.probe_failed(&container_id, kind, grace_period_seconds),
            },
            WorkEvent::ProberEnded | WorkEvent::ClaimsUnprepared | WorkEvent::EarlyPullEnded => {}
        }
    }

    fn start_ended(
        &mut self,
        name: String,
        outcome: StartOutcome,
        state: &mut PodState,
        now: Timestamp,
    ) {
        self.starts.remove(&name);
        // The old trigger was kept until now, so that this start could reuse the watches that it holds.
        if let Some(trigger) = self.retry_triggers.remove(&name) {
            trigger.abort();
        }
        match outcome {
            StartOutcome::StartedOrCancelled => state.start_ended(&name, None, now),
            StartOutcome::PostStartHookFailed { container_id } => {
                state.start_ended(&name, None, now);
                state.post_start_hook_failed(&name, container_id);
            }
            StartOutcome::Failed { failure, retry_on } => {
                state.start_ended(&name, Some(failure), now);
                if !retry_on.is_empty() {
                    let trigger = self.spawn(async {
                        select_all(retry_on).await;
                        WorkEvent::StartInputChanged
                    });
                    self.retry_triggers.insert(name, trigger);
                }
            }
        }
    }

    /// Aborts the remaining work of a terminated pod, but waits for a mount or an unmount that is in progress.
    pub(super) async fn shut_down(&mut self) {
        self.tasks.shutdown().await;
        std::mem::take(&mut self.stuck_sandbox_unmount)
            .join_all()
            .await;
        if let Some(managed) = self.volumes.take() {
            managed.volumes.stop().await;
        }
    }
}
