//! One container of a pod's spec, across all of its runs.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};

use super::obstacle::{Blocked, Obstacle};
use crate::probes::Health;
use crate::runtime::cri::ContainerState;
use crate::runtime::{Instance, Observed, Sandbox, labels};
use crate::spec::{PodExt, is_sidecar, plain_container};

pub(super) const HOOK_FAILED: &str = "FailedPostStartHook";

const FIRST_BACK_OFF: SignedDuration = SignedDuration::from_secs(10);
/// A run this long resets the back-off.
const STABLE_RUN: SignedDuration = SignedDuration::from_mins(10);
const LONGEST_PULL_BACK_OFF: SignedDuration = SignedDuration::from_mins(5);
const KILLED: i32 = 137;
/// As long as upstream may take to see an exit.
const SANDBOX_STOP_TIME: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::pod) enum Role {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::pod) enum Policy {
    Always,
    OnFailure,
    Never,
}

#[derive(Debug)]
pub(in crate::pod) struct Slot {
    pub(in crate::pod) role: Role,
    pub(in crate::pod) spec: Arc<Container>,
    pub(in crate::pod) hash: String,
    /// The resources that the container and the pod's cgroup really have.
    pub(in crate::pod) applied: Option<ResourceRequirements>,
    /// The ID of a run that no back-off follows, since those resources have changed after its start.
    pub(super) spared_run: Option<String>,
    /// The last two runs, remembered even when the runtime has lost them.
    pub(in crate::pod) latest: Option<Arc<Instance>>,
    pub(in crate::pod) previous: Option<Arc<Instance>>,
    /// What probes have found of the latest run.
    pub(in crate::pod) health: Option<Health>,
    /// Why the latest run has to be stopped.
    pub(in crate::pod) verdict: Option<Verdict>,
    pub(in crate::pod) starting: Option<Starting>,
    pub(in crate::pod) blocked: Option<Blocked>,
}

#[derive(Clone, Debug, PartialEq)]
pub(in crate::pod) struct Verdict {
    /// The run that it is about.
    pub(in crate::pod) id: String,
    pub(in crate::pod) message: String,
    pub(in crate::pod) grace_seconds: Option<i64>,
    /// Restart it whatever its exit code.
    pub(in crate::pod) restart: bool,
    pub(in crate::pod) is_from_probe: bool,
}

#[derive(Clone, Debug)]
pub(in crate::pod) struct Starting {
    pub(in crate::pod) hash: String,
    pub(in crate::pod) restart_count: u32,
    pub(in crate::pod) cancelled: bool,
}

impl Slot {
    /// The slots of a pod's spec, which keep what `old` knew.
    pub(super) fn for_pod(pod: &Pod, mut old: Vec<Slot>) -> Vec<Slot> {
        let spec = pod.pod_spec();
        let inits = pod.init_containers().iter().map(|c| {
            (
                if is_sidecar(c) {
                    Role::Sidecar
                } else {
                    Role::Init
                },
                c.clone(),
            )
        });
        let regular = spec
            .containers
            .iter()
            .map(|container| (Role::Regular, container.clone()));
        let ephemeral = spec
            .ephemeral_containers
            .iter()
            .flatten()
            .map(|c| (Role::Ephemeral, plain_container(c)));
        let carry_over = |(role, container): (Role, Container)| {
            let hash = labels::container_hash(
                &container.name,
                container.image.as_deref().unwrap_or_default(),
            );
            let known = old
                .iter()
                .position(|slot| slot.spec.name == container.name)
                .map(|index| old.swap_remove(index));
            // Its prober holds the old one.
            let unchanged = known.as_ref().filter(|known| *known.spec == container);
            let spec = unchanged.map_or_else(|| Arc::new(container), |known| known.spec.clone());
            match known {
                Some(known) => Slot {
                    blocked: known.blocked.filter(|_| known.hash == hash),
                    spec,
                    hash,
                    ..known
                },
                None => {
                    let (latest, previous, health, verdict, starting, blocked) = Default::default();
                    Slot {
                        role,
                        applied: spec.resources.clone(),
                        spared_run: None,
                        spec,
                        hash,
                        latest,
                        previous,
                        health,
                        verdict,
                        starting,
                        blocked,
                    }
                }
            }
        };
        inits
            .chain(regular)
            .chain(ephemeral)
            .map(carry_over)
            .collect::<Box<[_]>>()
            .into_vec()
    }

    pub(super) fn observe(&mut self, observed: &Observed, now: Timestamp) {
        let remembered = [self.latest.clone(), self.previous.clone()];
        self.merge_runs(observed, remembered.into_iter().flatten(), now);
    }

    pub(super) fn merge_runs(
        &mut self,
        observed: &Observed,
        remembered: impl Iterator<Item = Arc<Instance>>,
        now: Timestamp,
    ) {
        let lost = remembered.filter(|run| {
            !observed
                .instances
                .iter()
                .any(|present| present.id == run.id)
        });
        let present = observed
            .runs(&self.spec.name)
            .filter(|run| run.state != ContainerState::ContainerCreated);
        let mut runs: Vec<_> = present
            .cloned()
            .chain(lost.map(|run| as_lost(run, now)))
            .collect();
        runs.sort_by_key(|run| std::cmp::Reverse((run.restart_count, run.created_at)));
        runs.dedup_by(|one, other| one.id == other.id);
        if runs.first().map(|run| &run.id) != self.latest.as_ref().map(|run| &run.id) {
            (self.health, self.blocked) = (None, None);
            self.verdict
                .take_if(|verdict| runs.first().is_none_or(|run| run.id != verdict.id));
        }
        let mut runs = runs.into_iter();
        (self.latest, self.previous) = (runs.next(), runs.next());
    }

    pub(super) fn condemn_if_outdated(&mut self) {
        let Some(run) = self
            .latest
            .as_ref()
            .filter(|run| run.may_be_running() && self.verdict.is_none())
        else {
            return;
        };
        let problem = match self.role {
            _ if !run.is_running() => "is in an unknown state",
            Role::Regular | Role::Sidecar if run.hash != self.hash => "definition changed",
            _ if self.must_restart_to_resize() => "resize requires restart",
            _ => return,
        };
        let message = match self.role {
            Role::Sidecar if run.hash != self.hash => {
                format!("Init container {} {problem}", self.spec.name)
            }
            _ if run.is_running() && run.hash == self.hash => {
                format!("Container {} {problem}", self.spec.name)
            }
            _ => format!("Container {} {problem}, will be restarted", self.spec.name),
        };
        self.verdict = Some(Verdict {
            id: run.id.clone(),
            message,
            grace_seconds: None,
            restart: run.is_running(),
            is_from_probe: false,
        });
    }

    /// The run is about to be stopped with its sandbox. Its work is not done, whatever code it then exits with.
    pub(super) fn interrupt(&mut self) {
        if let Some(run) = self
            .latest
            .as_ref()
            .filter(|run| self.role == Role::Regular && run.is_running())
        {
            self.verdict.get_or_insert_with(|| Verdict {
                id: run.id.clone(),
                message: format!("Stopping container {}", run.name),
                grace_seconds: None,
                restart: true,
                is_from_probe: false,
            });
        }
    }

    /// A runtime that is told to stop a sandbox kills its containers first, and says nothing of the sandbox meanwhile.
    /// So a run that someone else has killed is not followed by another in that sandbox until this time.
    pub(in crate::pod) fn sandbox_in_doubt_until(&self, sandbox: &Sandbox) -> Option<Timestamp> {
        let run = self
            .latest
            .as_ref()
            .filter(|_| self.ran_in(sandbox) && self.verdict.is_none())?;
        let was_killed = run.has_exited() && run.exit_code == KILLED && run.reason != "OOMKilled";
        was_killed.then(|| run.finished_at.checked_add(SANDBOX_STOP_TIME).ok())?
    }

    pub(super) fn begin_start(&mut self) {
        self.starting = Some(Starting {
            hash: self.hash.clone(),
            restart_count: self.next_restart_count(),
            cancelled: false,
        });
    }

    /// Goes on showing an obstacle that an earlier daemon met, until the next try, which is due at once.
    pub(super) fn recall(&mut self, obstacle: Obstacle, now: Timestamp) {
        self.blocked.get_or_insert(Blocked {
            obstacle,
            since: now,
            retry_at: now,
            pause: SignedDuration::ZERO,
        });
    }

    pub(super) fn end_start(&mut self, obstacle: Option<Obstacle>, now: Timestamp) {
        let is_current = self
            .starting
            .take()
            .is_some_and(|starting| starting.hash == self.hash);
        let last_pause = self
            .blocked
            .take()
            .map_or(SignedDuration::ZERO, |blocked| blocked.pause);
        self.blocked = obstacle.filter(|_| is_current).map(|obstacle| {
            let pause = if obstacle.is_failed_pull() {
                (last_pause * 2).clamp(FIRST_BACK_OFF, LONGEST_PULL_BACK_OFF)
            } else {
                (last_pause * 2).clamp(SignedDuration::from_secs(1), FIRST_BACK_OFF)
            };
            Blocked {
                obstacle,
                since: now,
                retry_at: now + pause,
                pause,
            }
        });
    }

    pub(in crate::pod) fn next_restart_count(&self) -> u32 {
        self.latest
            .as_ref()
            .map_or(0, |run| run.restart_count.saturating_add(1))
    }

    pub(in crate::pod) fn ran_in(&self, sandbox: &Sandbox) -> bool {
        self.latest
            .as_ref()
            .is_some_and(|run| run.sandbox_id == sandbox.id)
    }

    /// The latest run exists, but its start has not returned: a `postStart` hook holds it.
    pub(in crate::pod) fn is_in_hook(&self) -> bool {
        let (Some(starting), Some(run)) = (&self.starting, &self.latest) else {
            return false;
        };
        let has_hook = self
            .spec
            .lifecycle
            .as_ref()
            .is_some_and(|lifecycle| lifecycle.post_start.is_some());
        has_hook && run.is_running() && run.restart_count >= starting.restart_count
    }

    /// The latest run, if it is up and past its hook.
    pub(in crate::pod) fn running(&self) -> Option<&Arc<Instance>> {
        self.latest
            .as_ref()
            .filter(|run| run.is_running() && !self.is_in_hook())
    }

    pub(in crate::pod) fn is_started(&self) -> bool {
        let hook_failed = self
            .verdict
            .as_ref()
            .is_some_and(|verdict| verdict.message == HOOK_FAILED);
        !hook_failed
            && self.running().is_some()
            && (self.spec.startup_probe.is_none()
                || self.health.is_some_and(|health| health.started))
    }

    pub(in crate::pod) fn is_ready(&self) -> bool {
        match self.role {
            Role::Init => self.has_succeeded(),
            Role::Ephemeral => false,
            _ => {
                self.is_started()
                    && (self.spec.readiness_probe.is_none()
                        || self.health.is_some_and(|health| health.ready))
            }
        }
    }

    pub(in crate::pod) fn has_ended(&self) -> bool {
        self.starting.is_none() && self.latest.as_ref().is_some_and(|run| run.has_exited())
    }

    pub(in crate::pod) fn has_succeeded(&self) -> bool {
        let ran_out_of_memory =
            |run: &Instance| self.role == Role::Init && run.reason == "OOMKilled";
        self.latest
            .as_ref()
            .is_some_and(|run| run.has_exited() && run.exit_code == 0 && !ran_out_of_memory(run))
    }

    pub(in crate::pod) fn lets_next_start(&self) -> bool {
        if self.role == Role::Sidecar {
            self.is_started() && self.verdict.is_none()
        } else {
            self.has_succeeded()
        }
    }

    /// Whether the latest run, once it has exited, is followed by another in the same sandbox.
    pub(in crate::pod) fn restarts(&self, policy: Policy) -> bool {
        match (self.role, policy) {
            (Role::Ephemeral, _) => false,
            (Role::Sidecar, _) | (Role::Regular, Policy::Always) => true,
            (Role::Regular, _) if self.verdict.as_ref().is_some_and(|verdict| verdict.restart) => {
                true
            }
            (_, Policy::Never) => false,
            _ => !self.has_succeeded(),
        }
    }

    /// The pause between the end of the latest run and the next. It is stored with the run, so it outlives the daemon.
    fn back_off(&self, longest: SignedDuration) -> SignedDuration {
        // As upstream's `GetBackoffKey`: another image or other resources may be the cure.
        let is_as_before = |run: &&Arc<Instance>| {
            run.hash == self.hash
                && !self.is_resizing()
                && self.spared_run.as_ref() != Some(&run.id)
        };
        let Some(run) = self.latest.as_ref().filter(is_as_before) else {
            return SignedDuration::ZERO;
        };
        if run
            .finished_at
            .duration_since(run.started_at.max(run.created_at))
            > STABLE_RUN
        {
            return SignedDuration::ZERO;
        }
        let stored = run
            .annotations
            .get(labels::BACK_OFF_SECONDS)
            .and_then(|seconds| seconds.parse().ok());
        let by_count = || {
            run.restart_count
                .checked_sub(1)
                .map_or(0, |doublings| FIRST_BACK_OFF.as_secs() << doublings.min(8))
        };
        SignedDuration::from_secs(stored.unwrap_or_else(by_count))
            .clamp(SignedDuration::ZERO, longest)
    }

    /// How much of the back-off is really waited. Upstream restarts a container in the same sync in which it kills it for a
    /// probe, so `doBackOff` counts from the end of the run before.
    pub(in crate::pod) fn pause(&self, longest: SignedDuration) -> SignedDuration {
        let back_off = self.back_off(longest);
        let was_probed_out = self
            .verdict
            .as_ref()
            .is_some_and(|verdict| verdict.is_from_probe);
        match (&self.latest, &self.previous) {
            (Some(latest), Some(previous))
                if was_probed_out
                    && latest.finished_at.duration_since(previous.finished_at) >= back_off =>
            {
                SignedDuration::ZERO
            }
            _ => back_off,
        }
    }

    /// None if nothing holds the next start back.
    pub(in crate::pod) fn start_due(&self, longest_back_off: SignedDuration) -> Option<Timestamp> {
        let backed_off = self
            .latest
            .as_ref()
            .map(|run| (run.finished_at, self.pause(longest_back_off)));
        let backed_off = backed_off
            .filter(|(_, pause)| !pause.is_zero())
            .map(|(end, pause)| end + pause);
        backed_off.max(self.blocked.as_ref().map(|blocked| blocked.retry_at))
    }

    /// The back-off to store with the next run.
    pub(in crate::pod) fn next_back_off(&self, longest: SignedDuration) -> SignedDuration {
        match self.latest {
            None => SignedDuration::ZERO,
            Some(_) => (self.back_off(longest) * 2)
                .max(FIRST_BACK_OFF)
                .min(longest),
        }
    }
}

fn as_lost(run: Arc<Instance>, now: Timestamp) -> Arc<Instance> {
    if run.has_exited() {
        return run;
    }
    Arc::new(Instance {
        state: ContainerState::ContainerExited,
        exit_code: KILLED,
        reason: "ContainerStatusUnknown".to_owned(),
        message: "The container could not be located when the pod was deleted.  The container used to be Running"
            .to_owned(),
        finished_at: now,
        ..Instance::clone(&run)
    })
}
