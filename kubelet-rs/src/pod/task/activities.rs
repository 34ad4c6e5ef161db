//! What runs beside a pod's task (actions, probes and volumes), and the news that comes back from it.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::select_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::metrics::POD_WORK;
use crate::pod::plan::Action;
use crate::pod::state::{Chore, ChoreFailure, PodState, StopTerms};
use crate::pod::work::{Start, StartOutcome, Worker};
use crate::probes::{Finding, Prober};
use crate::spec::{PodExt, target_of};
use crate::volumes::PodVolumes;

pub(super) enum News {
    VolumesReady,
    ChoreEnded(Chore, Result<(), ChoreFailure>),
    StartEnded(String, StartOutcome),
    StopEnded(String),
    /// Something that a failed start depended on has changed.
    WorthRetrying,
    Probed(String, Finding),
    Nothing,
}

/// A prober is replaced when any of this changes.
#[derive(PartialEq, Eq, Hash)]
struct ProberKey {
    container_id: String,
    is_stopping: bool,
    pod_ip: Option<String>,
}

pub(super) struct Activities {
    work: JoinSet<News>,
    ending: CancellationToken,
    /// By container name.
    starts: HashMap<String, CancellationToken>,
    retry_triggers: HashMap<String, AbortHandle>,
    /// By container ID.
    stops: HashMap<String, watch::Sender<StopTerms>>,
    probers: HashMap<ProberKey, AbortHandle>,
    /// Boxed, since a channel sets room for 32 aside.
    findings: (
        mpsc::UnboundedSender<Box<News>>,
        mpsc::UnboundedReceiver<Box<News>>,
    ),
    volumes: Option<(PodVolumes, watch::Sender<Arc<Pod>>)>,
    /// Apart from `work`, since an unmount is waited for and not aborted.
    early_unmount: JoinSet<()>,
}

impl Activities {
    pub(super) fn new() -> Self {
        let (work, ending, starts, retry_triggers, stops, probers, volumes) = Default::default();
        Self {
            work,
            ending,
            starts,
            retry_triggers,
            stops,
            probers,
            volumes,
            findings: mpsc::unbounded_channel(),
            early_unmount: JoinSet::new(),
        }
    }

    /// Call it before the state learns of the action.
    pub(super) fn perform(&mut self, action: &Action, state: &PodState, worker: &Worker) {
        let worker = worker.clone();
        let slot = |name: &str| state.slots.iter().find(|slot| slot.spec.name == name);
        match action.clone() {
            Action::Chore(chore) => {
                let (observed, resizes) = (state.observed.clone(), state.resizes());
                let ending = self.ending.clone();
                self.work.spawn(async move {
                    let _timer = POD_WORK.with_label_values(&["sync"]).start_timer();
                    let outcome = worker.do_chore(&chore, &observed, &resizes, &ending).await;
                    News::ChoreEnded(chore, outcome)
                });
            }
            Action::Start {
                name,
                restart_count,
                back_off,
            } => {
                let (Some(own), Some(sandbox), Some((volumes, _))) =
                    (slot(&name), state.sandbox(), &self.volumes)
                else {
                    unreachable!(
                        "a start is planned only for a container of a prepared pod with a sandbox"
                    );
                };
                let start = Start {
                    container: own.spec.clone(),
                    sandbox: sandbox.clone(),
                    restart_count,
                    back_off_seconds: back_off.as_secs(),
                    target: target_of(&state.pod, &name).map(|target| {
                        let run = slot(target).and_then(|slot| slot.latest.as_ref());
                        run.map(|run| run.id.clone())
                            .ok_or_else(|| target.to_owned())
                    }),
                    volumes: volumes.clone(),
                };
                let cancel = self.starts.entry(name.clone()).or_default().clone();
                self.work.spawn(async move {
                    let _timer = POD_WORK.with_label_values(&["create"]).start_timer();
                    News::StartEnded(name, worker.start(start, cancel).await)
                });
            }
            Action::CancelStart { name } => self
                .starts
                .get(&name)
                .into_iter()
                .for_each(CancellationToken::cancel),
            Action::Stop {
                run,
                terms,
                message,
            } => match self.stops.get(&run.id) {
                Some(under_way) => under_way.send_modify(|known| *known = terms),
                None => {
                    let is_retry = state.stops.contains_key(&run.id);
                    let with_hook = slot(&run.name)
                        .filter(|_| !is_retry)
                        .map(|slot| slot.spec.clone());
                    let terms = self
                        .stops
                        .entry(run.id.clone())
                        .or_insert(watch::Sender::new(terms))
                        .subscribe();
                    self.work.spawn(async move {
                        worker.stop(&run, with_hook, message, terms).await;
                        News::StopEnded(run.id.clone())
                    });
                }
            },
        }
    }

    /// Brings the volumes and probes in line with the state.
    pub(super) fn follow(&mut self, state: &PodState, worker: &Worker) {
        if state.ending.is_some() {
            self.ending.cancel();
        }
        if state.is_stuck_on_its_sandbox() && self.early_unmount.is_empty() {
            self.unmount_early(worker.clone());
        }
        match &self.volumes {
            Some((_, pod)) => {
                pod.send_if_modified(|known| {
                    !Arc::ptr_eq(&std::mem::replace(known, worker.pod.clone()), known)
                });
            }
            None if state.ending.is_some() => {}
            None => {
                let pod = watch::Sender::new(worker.pod.clone());
                let volumes = worker.context.volumes.set_up(pod.subscribe());
                self.volumes = Some((volumes.clone(), pod));
                self.work.spawn(async move {
                    volumes.ready().await;
                    News::VolumesReady
                });
            }
        }

        let mut unwanted = std::mem::take(&mut self.probers);
        for slot in state
            .slots
            .iter()
            .filter(|slot| Prober::is_needed(&slot.spec))
        {
            let Some(run) = slot.running() else { continue };
            let is_stopping = state.ending.is_some() || slot.verdict.is_some();
            let key = ProberKey {
                container_id: run.id.clone(),
                is_stopping,
                pod_ip: worker.pod.pod_status().pod_ip.clone(),
            };
            let prober = unwanted.remove(&key).unwrap_or_else(|| {
                let (id, findings) = (run.id.clone(), self.findings.0.clone());
                let (target, health) = (
                    worker.target(&slot.spec, &id),
                    slot.health.unwrap_or_default(),
                );
                let prober = Prober {
                    target,
                    clock: worker.context.clock.clone(),
                    started_at: run.started_at,
                    health,
                    is_stopping,
                };
                self.work.spawn(async move {
                    prober
                        .run(|finding| {
                            drop(findings.send(Box::new(News::Probed(id.clone(), finding))))
                        })
                        .await;
                    News::Nothing
                })
            });
            self.probers.insert(key, prober);
        }
        unwanted.values().for_each(AbortHandle::abort);
    }

    /// A sandbox uses no volume, and another pod may be waiting for one that is `ReadWriteOncePod`.
    fn unmount_early(&mut self, worker: Worker) {
        let volumes = self.volumes.take();
        self.early_unmount.spawn(async move {
            if let Some((volumes, _)) = volumes {
                volumes.stop().await;
            }
            worker.unmount_volumes().await;
        });
    }

    pub(super) fn restart_probes(&mut self) {
        self.probers.drain().for_each(|(_, prober)| prober.abort());
    }

    /// The next news from a probe alone. Cancel-safe.
    pub(super) async fn finding(&mut self) -> Option<News> {
        self.findings.1.recv().await.map(|news| *news)
    }

    /// Cancel-safe. A panic in any activity becomes the task's own.
    pub(super) async fn news(&mut self) -> News {
        loop {
            tokio::select! {
                Some(news) = self.findings.1.recv() => return *news,
                Some(joined) = self.work.join_next() => match joined {
                    Ok(news) => return news,
                    Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
                    Err(_aborted) => {}
                },
            }
        }
    }

    pub(super) fn apply(&mut self, news: News, state: &mut PodState, now: Timestamp) {
        match news {
            News::VolumesReady => state.prepared = true,
            News::ChoreEnded(chore, outcome) => state.chore_ended(&chore, outcome, now),
            News::StartEnded(name, outcome) => self.start_ended(name, outcome, state, now),
            News::StopEnded(id) => {
                self.stops.remove(&id);
                state.stop_ended(&id, now);
            }
            News::WorthRetrying => state.retry_starts(now),
            News::Probed(id, Finding::Health(health)) => state.probed(&id, health),
            News::Probed(
                id,
                Finding::Failed {
                    kind,
                    grace_seconds,
                },
            ) => state.probe_failed(&id, kind, grace_seconds),
            News::Nothing => {}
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
        // Only now, so that the start could use the watches that the old trigger holds.
        self.retry_triggers
            .remove(&name)
            .inspect(|trigger| trigger.abort());
        match outcome {
            StartOutcome::Done => state.start_ended(&name, None, now),
            StartOutcome::HookFailed(id) => {
                state.start_ended(&name, None, now);
                state.hook_failed(&name, id);
            }
            StartOutcome::Blocked(obstacle, changes) => {
                state.start_ended(&name, Some(obstacle), now);
                if !changes.is_empty() {
                    let trigger = self.work.spawn(async {
                        select_all(changes).await;
                        News::WorthRetrying
                    });
                    self.retry_triggers.insert(name, trigger);
                }
            }
        }
    }

    /// Ends what is left once the pod has stopped. A mount that is under way is waited for.
    pub(super) async fn stop(&mut self) {
        self.work.shutdown().await;
        std::mem::take(&mut self.early_unmount).join_all().await;
        if let Some((volumes, _)) = self.volumes.take() {
            volumes.stop().await;
        }
    }
}
