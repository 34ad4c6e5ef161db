//! Startup, liveness and readiness probes of one run of a container.

mod check;
mod exchange;
pub(crate) mod http;
pub(crate) mod metrics;
mod schedule;
mod tls;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, ObjectReference, Probe};
use tokio::time::Instant;

use self::check::Outcome;
use self::schedule::{Schedule, Timing};
use crate::clock::Clock;
use crate::events::{Recorder, Severity};
use crate::runtime::Runtime;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Health {
    pub(crate) started: bool,
    pub(crate) ready: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Startup,
    Liveness,
    Readiness,
}

pub(crate) enum Finding {
    Health(Health),
    /// The container has to be stopped, within the probe's own grace period if it has one.
    Failed {
        kind: Kind,
        grace_seconds: Option<i64>,
    },
}

/// A running container, and the means to reach it.
#[derive(Clone)]
pub(crate) struct Target {
    /// As events name it. A prober lasts as long as its container, and would keep an old copy of the pod alive.
    pub(crate) reference: ObjectReference,
    pub(crate) pod_ip: Option<String>,
    pub(crate) container: Arc<Container>,
    pub(crate) container_id: String,
    pub(crate) runtime: Runtime,
    pub(crate) recorder: Recorder,
}

pub(crate) struct Prober {
    pub(crate) target: Target,
    pub(crate) clock: Clock,
    pub(crate) started_at: Timestamp,
    /// What is known already, of a container that was adopted or is being stopped.
    pub(crate) health: Health,
    /// A container that is being stopped is probed for readiness alone.
    pub(crate) is_stopping: bool,
}

impl Prober {
    pub(crate) fn is_needed(container: &Container) -> bool {
        container.startup_probe.is_some()
            || container.liveness_probe.is_some()
            || container.readiness_probe.is_some()
    }

    pub(crate) async fn run(self, report: impl Fn(Finding)) {
        let container = &self.target.container;
        if let Some(probe) = container
            .startup_probe
            .as_ref()
            .filter(|_| !self.health.started)
        {
            if self.is_stopping {
                return;
            }
            if !self
                .next_verdict(
                    Kind::Startup,
                    probe,
                    &mut self.schedule(Kind::Startup, probe),
                )
                .await
            {
                return report(Finding::Failed {
                    kind: Kind::Startup,
                    grace_seconds: probe.termination_grace_period_seconds,
                });
            }
            report(Finding::Health(Health {
                started: true,
                ready: false,
            }));
        }
        let liveness = async {
            let probe = container
                .liveness_probe
                .as_ref()
                .filter(|_| !self.is_stopping)?;
            let mut schedule = self.schedule(Kind::Liveness, probe);
            while self
                .next_verdict(Kind::Liveness, probe, &mut schedule)
                .await
            {}
            report(Finding::Failed {
                kind: Kind::Liveness,
                grace_seconds: probe.termination_grace_period_seconds,
            });
            Some(())
        };
        let readiness = async {
            let Some(probe) = &container.readiness_probe else {
                return;
            };
            let (mut schedule, mut known) = (self.schedule(Kind::Readiness, probe), None);
            loop {
                let ready = self
                    .next_verdict(Kind::Readiness, probe, &mut schedule)
                    .await;
                if known.replace(ready) != Some(ready) {
                    report(Finding::Health(Health {
                        started: true,
                        ready,
                    }));
                }
            }
        };
        tokio::join!(liveness, readiness);
    }

    fn schedule(&self, kind: Kind, probe: &Probe) -> Schedule {
        let timing = Timing::of(probe);
        let age = self.clock.since(self.started_at);
        let mut first = Instant::now() + timing.initial_delay.saturating_sub(age);
        if self.health.ready && !self.is_stopping {
            // After a restart of the daemon, the node's probes would otherwise all fall due together.
            first += timing.period.mul_f64(fastrand::f64());
        }
        Schedule::new(kind, timing, first, self.clock.started(), self.health.ready)
    }

    /// Probes until a threshold is reached, and says which.
    async fn next_verdict(&self, kind: Kind, probe: &Probe, schedule: &mut Schedule) -> bool {
        let Target {
            reference,
            container,
            recorder,
            ..
        } = &self.target;
        let warn = |reason, message| {
            recorder.record(reference.clone(), Severity::Warning, reason, message)
        };
        loop {
            tokio::time::sleep_until(schedule.due()).await;
            let began = Instant::now();
            let outcome = Box::pin(check::run(&self.target, probe, schedule.timeout())).await;
            let passed = outcome.passed();
            // An early try that fails counts for nothing, here as elsewhere.
            if passed == Some(true) || !schedule.is_early() {
                metrics::record(reference, &container.name, kind, passed, began.elapsed());
            }
            match outcome {
                Outcome::Passed => {}
                Outcome::Warning(output) => {
                    warn("ProbeWarning", format!("{kind:?} probe warning: {output}"))
                }
                _ if schedule.is_early() => {}
                Outcome::Failed(output) => {
                    warn("Unhealthy", format!("{kind:?} probe failed: {output}"))
                }
                Outcome::Unknown(error) => warn(
                    "Unhealthy",
                    format!("{kind:?} probe errored and resulted in unknown state: {error}"),
                ),
            }
            if let Some(verdict) = schedule.record(passed, Instant::now()) {
                return verdict;
            }
        }
    }
}
