//! Stands in for the pod's task: it plans after every step, and its actions take effect when a step says so.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::world::World;
use super::{Step, rules};
use crate::node::Facts;
use crate::pod::plan::{Action, plan};
use crate::pod::state::{Chore, Obstacle, PodState, Role};
use crate::pod::status::status;
use crate::probes::{Health, Kind};
use crate::runtime::cri::ContainerState;
use crate::runtime::{Instance, labels};
use crate::spec::{PodExt, container_statuses};

pub(super) const LONGEST_BACK_OFF: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Succeeds,
    Fails,
    /// The call fails, but leaves something in the runtime.
    FailsHalfway,
}

#[expect(clippy::large_enum_variant, reason = "there are only ever a few")]
#[derive(Debug)]
pub(super) enum Work {
    Chore(Chore),
    Start(Instance),
    Hook { name: String, id: String },
    Stop(String),
}

pub(super) struct Node {
    pub(super) api: Arc<Pod>,
    pub(super) world: World,
    pub(super) state: PodState,
    pub(super) now: Timestamp,
    /// The runs that there is a reason to stop.
    pub(super) doomed: Vec<String>,
    pub(super) work: Vec<Work>,
}

fn pick<T>(mut items: Vec<T>, index: usize) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(index % items.len()))
}

impl Node {
    pub(super) fn new(api: Arc<Pod>) -> Self {
        let now = Timestamp::from_second(1_000_000).unwrap();
        let state = PodState::new(api.clone(), Arc::default(), LONGEST_BACK_OFF, now);
        let mut node = Self {
            api,
            world: World::default(),
            state,
            now,
            doomed: Vec::new(),
            work: Vec::new(),
        };
        node.react();
        node
    }

    pub(super) fn take(&mut self, step: Step) {
        let running = self.world.running();
        match step {
            Step::FinishWork(index, outcome) => self.finish(index, outcome),
            Step::Exit(index, code) => pick(running, index)
                .into_iter()
                .for_each(|run| self.world.exit(&run.id, code, self.now)),
            Step::PassProbes(index) => pick(running, index).into_iter().for_each(|run| {
                self.state.probed(
                    &run.id,
                    Health {
                        started: true,
                        ready: true,
                    },
                )
            }),
            Step::FailLiveness(index) => {
                if let Some(run) = pick(running, index)
                    .filter(|run| rules::role(&self.state, &run.name) != Role::Init)
                {
                    self.state.probe_failed(&run.id, Kind::Liveness, None);
                    self.doomed.push(run.id);
                }
            }
            Step::EditImage(index) => self.edit(|pod, _| {
                let containers = pod.spec.as_mut().unwrap().containers.iter_mut().collect();
                pick(containers, index)
                    .unwrap()
                    .image
                    .as_mut()
                    .unwrap()
                    .push('0');
            }),
            Step::Delete(grace) => self.edit(|pod, now| {
                pod.metadata.deletion_timestamp = Some(Time(now));
                pod.metadata.deletion_grace_period_seconds =
                    Some(grace.min(pod.metadata.deletion_grace_period_seconds.unwrap_or(grace)));
            }),
            Step::LoseSandbox => self
                .world
                .sandboxes
                .iter_mut()
                .for_each(|sandbox| sandbox.ready = false),
            Step::RemoveFromRuntime(index) => self.remove_published_run(index),
            Step::ReachApiServer => {
                let status = self.state.status.clone();
                self.edit(|pod, _| pod.status = Some(status));
            }
            Step::RestartDaemon => {
                self.work.clear();
                self.state = PodState::new(
                    self.api.clone(),
                    Arc::new(self.world.observed()),
                    LONGEST_BACK_OFF,
                    self.now,
                );
            }
            Step::Wait(seconds) => self.now += SignedDuration::from_secs(seconds),
        }
        self.react();
    }

    pub(super) fn finish_all_work(&mut self) {
        for _ in 0..100 {
            if self.work.is_empty() {
                return;
            }
            self.take(Step::FinishWork(0, Outcome::Succeeds));
        }
        panic!("the work never ends: {:?}", self.work);
    }

    pub(super) fn touches_containers(&self) -> bool {
        let is_in_status = |id: &str| {
            serde_json::json!(self.api.status)
                .to_string()
                .contains(&format!("://{id}\""))
        };
        self.work.iter().any(|work| match work {
            Work::Chore(Chore::StopSandbox(_)) => false,
            // The task that saw the pod end leaves what is outdated to its tear-down, which is not simulated.
            Work::Chore(Chore::RemoveContainer(id) | Chore::RemoveSandbox(id)) => {
                !self.api.has_finished() || is_in_status(id)
            }
            _ => true,
        })
    }

    /// From here on every call works, every probe passes, and every init container succeeds.
    pub(super) fn settle(&mut self) {
        for _ in 0..12 {
            self.finish_all_work();
            for run in self.world.running() {
                self.state.probed(
                    &run.id,
                    Health {
                        started: true,
                        ready: true,
                    },
                );
                if rules::role(&self.state, &run.name) == Role::Init {
                    self.world.exit(&run.id, 0, self.now);
                }
            }
            self.take(Step::Wait(LONGEST_BACK_OFF.as_secs()));
        }
        self.take(Step::ReachApiServer);
    }

    fn edit(&mut self, change: impl FnOnce(&mut Pod, Timestamp)) {
        change(Arc::make_mut(&mut self.api), self.now);
        self.state.update_pod(self.api.clone(), self.now);
    }

    /// What neither the runtime nor the API server has a record of, no daemon can know after a restart.
    fn remove_published_run(&mut self, index: usize) {
        let ended = container_statuses(self.api.pod_status()).filter_map(|status| {
            status
                .state
                .as_ref()?
                .terminated
                .as_ref()?
                .container_id
                .as_ref()
        });
        let ids = ended
            .map(|id| id.trim_start_matches("://").to_owned())
            .collect();
        self.world.removed.extend(pick(ids, index));
    }

    fn react(&mut self) {
        self.state
            .observe(Arc::new(self.world.observed()), self.now);
        (self.state.prepared, self.state.network_ready) = (true, true);
        self.state.advance(self.now);
        let status = status(&self.state, &Facts::default(), self.now);
        rules::check_status(self, &status);
        self.state.status = status;
        if self.state.stopped {
            return self.work.clear();
        }
        for action in plan(&self.state, self.now).actions {
            rules::check_action(self, &action);
            self.begin(&action);
            self.state.begin(&action);
        }
        assert_eq!(
            plan(&self.state, self.now).actions,
            [],
            "nothing is asked for twice"
        );
    }

    fn begin(&mut self, action: &Action) {
        match action.clone() {
            Action::Chore(chore) => self.work.push(Work::Chore(chore)),
            Action::Start {
                name,
                restart_count,
                back_off,
            } => self.work.push(Work::Start(Instance {
                sandbox_id: self.state.sandbox().unwrap().id.clone(),
                hash: self
                    .state
                    .slots
                    .iter()
                    .find(|slot| slot.spec.name == name)
                    .unwrap()
                    .hash
                    .clone(),
                annotations: [(
                    labels::BACK_OFF_SECONDS.to_owned(),
                    back_off.as_secs().to_string(),
                )]
                .into(),
                name,
                restart_count,
                ..Default::default()
            })),
            // The start may be past the point where it can be cancelled, so it goes on and may yet succeed.
            Action::CancelStart { .. } => {}
            Action::Stop { run, .. }
                if self
                    .work
                    .iter()
                    .any(|work| matches!(work, Work::Stop(id) if *id == run.id)) => {}
            Action::Stop { run, .. } => self.work.push(Work::Stop(run.id.clone())),
        }
    }

    fn finish(&mut self, index: usize, outcome: Outcome) {
        let is_held = |work: &Work| matches!(work, Work::Stop(id) if !self.state.stops[id].terms.may_signal && self.now < self.state.stops[id].terms.deadline);
        let Some(index) = pick(
            (0..self.work.len())
                .filter(|index| !is_held(&self.work[*index]))
                .collect(),
            index,
        ) else {
            return;
        };
        // So that times, which the API keeps in seconds, tell what came first.
        self.now += SignedDuration::from_secs(1);
        let (now, takes_effect) = (self.now, outcome != Outcome::Fails);
        match self.work.remove(index) {
            Work::Chore(chore) => {
                match &chore {
                    _ if !takes_effect => {}
                    Chore::CreateSandbox => self.world.add_sandbox(now),
                    Chore::Resize => unreachable!("no step changes resources"),
                    Chore::StopSandbox(id) => self.world.stop_sandbox(id),
                    Chore::RemoveSandbox(id) | Chore::RemoveContainer(id) => {
                        self.world.removed.push(id.clone())
                    }
                }
                self.state.chore_ended(
                    &chore,
                    if outcome == Outcome::Succeeds {
                        Ok(())
                    } else {
                        Err(String::new())
                    },
                    now,
                );
            }
            Work::Start(run) => self.finish_start(
                Instance {
                    created_at: now,
                    started_at: now,
                    ..run
                },
                outcome,
            ),
            Work::Hook { name, id } => {
                self.state.start_ended(&name, None, now);
                if outcome != Outcome::Succeeds {
                    self.state.hook_failed(&name, id.clone());
                    self.doomed.push(id);
                }
            }
            Work::Stop(id) => {
                if takes_effect {
                    self.world.exit(&id, 143, now);
                }
                self.state.stop_ended(&id, now);
            }
        }
    }

    fn finish_start(&mut self, run: Instance, outcome: Outcome) {
        let name = run.name.clone();
        if outcome != Outcome::Succeeds {
            if outcome == Outcome::FailsHalfway {
                self.world.add_run(Instance {
                    state: ContainerState::ContainerCreated,
                    ..run
                });
            }
            return self.state.start_ended(
                &name,
                Some(Obstacle {
                    reason: "RunContainerError",
                    message: String::new(),
                }),
                self.now,
            );
        }
        let id = self.world.add_run(Instance {
            state: ContainerState::ContainerRunning,
            ..run
        });
        if self
            .api
            .declared_containers()
            .any(|container| container.name == name && container.lifecycle.is_some())
        {
            self.work.push(Work::Hook { name, id });
        } else {
            self.state.start_ended(&name, None, self.now);
        }
    }
}
