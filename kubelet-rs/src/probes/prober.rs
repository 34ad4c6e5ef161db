//! Runs a container's probes on their schedules, and reports changes in its health.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Probe};
use tokio::time::Instant;

use super::handlers::{self, Outcome};
use super::metrics;
use super::results::{ProbeResult, ProbeStatus, ProbeType, ProbeUpdate};
use super::schedule::{Schedule, Timing};
use super::target::ProbeTarget;
use crate::clock::Clock;
use crate::events::EventType;
use crate::spec::api_values::EventReason;

pub(crate) struct Prober {
    pub(crate) target: ProbeTarget,
    pub(crate) clock: Clock,
    pub(crate) started_at: Timestamp,
    /// The health to begin with. It is already known for a container that was adopted or is being stopped.
    pub(crate) initial_status: ProbeStatus,
    /// A container that is being stopped gets only its readiness probe.
    pub(crate) is_stopping: bool,
}

impl Prober {
    pub(crate) fn has_probes(container: &Container) -> bool {
        container.startup_probe.is_some()
            || container.liveness_probe.is_some()
            || container.readiness_probe.is_some()
    }

    pub(crate) async fn run(&self, report: impl Fn(ProbeUpdate)) {
        let container = &self.target.container;
        if let Some(probe) = container
            .startup_probe
            .as_ref()
            .filter(|_| !self.initial_status.started)
        {
            if self.is_stopping {
                return;
            }
            let mut schedule = self.schedule(ProbeType::Startup, probe);
            if !self
                .probe_until_threshold(ProbeType::Startup, probe, &mut schedule)
                .await
            {
                report(ProbeUpdate::Failed {
                    kind: ProbeType::Startup,
                    grace_period_seconds: probe.termination_grace_period_seconds,
                });
                return;
            }
            report(ProbeUpdate::Status(ProbeStatus {
                started: true,
                ready: false,
            }));
        }
        let liveness = async {
            let Some(probe) = container
                .liveness_probe
                .as_ref()
                .filter(|_| !self.is_stopping)
            else {
                return;
            };
            let mut schedule = self.schedule(ProbeType::Liveness, probe);
            while self
                .probe_until_threshold(ProbeType::Liveness, probe, &mut schedule)
                .await
            {}
            report(ProbeUpdate::Failed {
                kind: ProbeType::Liveness,
                grace_period_seconds: probe.termination_grace_period_seconds,
            });
        };
        let readiness = async {
            let Some(probe) = &container.readiness_probe else {
                return;
            };
            let mut schedule = self.schedule(ProbeType::Readiness, probe);
            let mut last_reported = None;
            loop {
                let ready = self
                    .probe_until_threshold(ProbeType::Readiness, probe, &mut schedule)
                    .await;
                if last_reported.replace(ready) != Some(ready) {
                    report(ProbeUpdate::Status(ProbeStatus {
                        started: true,
                        ready,
                    }));
                }
            }
        };
        tokio::join!(liveness, readiness);
    }

    fn schedule(&self, kind: ProbeType, probe: &Probe) -> Schedule {
        let timing = Timing::of(probe);
        let age = self.clock.since(self.started_at);
        let mut first_attempt = Instant::now() + timing.initial_delay.saturating_sub(age);
        if self.initial_status.ready && !self.is_stopping {
            // Add jitter, or all of the node's probes would run at the same time after the kubelet restarts.
            first_attempt += timing.period.mul_f64(fastrand::f64());
        }
        Schedule::new(
            kind,
            timing,
            first_attempt,
            self.clock.start_instant(),
            self.initial_status.ready,
        )
    }

    /// Probes until a threshold is reached. Returns true for `successThreshold`, and false for `failureThreshold`.
    async fn probe_until_threshold(
        &self,
        kind: ProbeType,
        probe: &Probe,
        schedule: &mut Schedule,
    ) -> bool {
        let ProbeTarget {
            reference,
            container,
            recorder,
            ..
        } = &self.target;
        let warn = |reason, message| {
            recorder.record(reference.clone(), EventType::Warning, reason, message)
        };
        loop {
            tokio::time::sleep_until(schedule.due()).await;
            let attempt_start = Instant::now();
            let outcome = Box::pin(handlers::run(&self.target, probe, schedule.timeout())).await;
            let result = outcome.result();
            // An early attempt that fails is ignored: it has no metric and no event.
            if result == ProbeResult::Success || !schedule.is_early() {
                metrics::record(
                    reference,
                    &container.name,
                    kind,
                    result,
                    attempt_start.elapsed(),
                );
            }
            match outcome {
                Outcome::Success => {}
                Outcome::Warning(output) => warn(
                    EventReason::ProbeWarning,
                    format!("{kind:?} probe warning: {output}"),
                ),
                _ if schedule.is_early() => {}
                Outcome::Failure(output) => warn(
                    EventReason::Unhealthy,
                    format!("{kind:?} probe failed: {output}"),
                ),
                Outcome::Unknown(error) => warn(
                    EventReason::Unhealthy,
                    format!("{kind:?} probe errored and resulted in unknown state: {error}"),
                ),
            }
            if let Some(is_healthy) = schedule.record(result, Instant::now()) {
                return is_healthy;
            }
        }
    }
}
