//! When a probe runs, and when its results amount to a verdict.

use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use tokio::time::Instant;

use super::Kind;

const FIRST_EARLY_PAUSE: Duration = Duration::from_millis(50);
const EARLY_PAUSE_GROWTH: f64 = 1.7;
/// They reach about 14 s past the first run.
const MOST_EARLY_RUNS: i32 = 10;
/// Every period is a multiple of it.
const BEAT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub(super) initial_delay: Duration,
    pub(super) period: Duration,
    timeout: Duration,
    success_threshold: u32,
    failure_threshold: u32,
}

impl Timing {
    pub(super) fn of(probe: &Probe) -> Self {
        let or = |given: Option<i32>, default| {
            given
                .filter(|number| *number > 0)
                .map_or(default, i32::unsigned_abs)
        };
        let seconds = |given, default| Duration::from_secs(or(given, default).into());
        Self {
            initial_delay: seconds(probe.initial_delay_seconds, 0),
            period: seconds(probe.period_seconds, 10),
            timeout: seconds(probe.timeout_seconds, 1),
            success_threshold: or(probe.success_threshold, 1),
            failure_threshold: or(probe.failure_threshold, 3),
        }
    }
}

/// Regular runs come once a period. Until the probe first passes, early ones fill the gaps, ever less often;
/// their failures do not count.
pub(super) struct Schedule {
    timing: Timing,
    regular: Instant,
    first_beat: Instant,
    early: Option<Instant>,
    /// How many early runs there have been. None once no more are to come.
    early_runs: Option<i32>,
    successes: u32,
    failures: u32,
}

impl Schedule {
    pub(super) fn new(
        kind: Kind,
        timing: Timing,
        first: Instant,
        first_beat: Instant,
        was_ready: bool,
    ) -> Self {
        // Upstream's first run comes up to a period after ours, so a failure of ours must neither warn nor count.
        let begins_early = kind != Kind::Readiness;
        Self {
            timing,
            regular: if begins_early {
                first + timing.period
            } else {
                first
            },
            first_beat,
            early: begins_early.then_some(first),
            early_runs: (kind != Kind::Liveness && !was_ready).then_some(0),
            successes: 0,
            failures: 0,
        }
    }

    pub(super) fn due(&self) -> Instant {
        self.early.unwrap_or(self.regular)
    }

    pub(super) fn is_early(&self) -> bool {
        self.early.is_some()
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timing.timeout
    }

    /// Takes the result of the run that was due; None if it could not be made.
    pub(super) fn record(&mut self, passed: Option<bool>, now: Instant) -> Option<bool> {
        let was_early = self.early.take().is_some();
        if !was_early {
            self.regular = (self.regular + self.timing.period).max(now);
        }
        if passed == Some(true) {
            self.early_runs = None;
            if was_early {
                self.regular = now + self.timing.period;
            }
            self.regular = on_the_beat(self.regular, self.first_beat);
            self.successes = self.successes.saturating_add(1);
            self.failures = 0;
            return (self.successes >= self.timing.success_threshold).then_some(true);
        }
        if let Some(runs) = &mut self.early_runs {
            *runs += i32::from(was_early);
            let next = now + FIRST_EARLY_PAUSE.mul_f64(EARLY_PAUSE_GROWTH.powi(*runs));
            self.early = Some(next).filter(|next| *next < self.regular && *runs < MOST_EARLY_RUNS);
        }
        if was_early || passed.is_none() {
            return None;
        }
        (self.successes, self.failures) = (0, self.failures.saturating_add(1));
        (self.failures >= self.timing.failure_threshold).then_some(false)
    }
}

/// Waking up costs more than a probe, so those that are passing fall due together.
fn on_the_beat(due: Instant, first_beat: Instant) -> Instant {
    first_beat
        + Duration::from_nanos_u128(
            (due - first_beat)
                .as_nanos()
                .next_multiple_of(BEAT.as_nanos()),
        )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The first verdict and its time, for a container that is healthy between two moments.
    fn first_verdict(
        kind: Kind,
        probe: &Probe,
        healthy: std::ops::Range<f64>,
        wanted: bool,
    ) -> (f64, u32) {
        let (start, timing) = (Instant::now(), Timing::of(probe));
        let mut schedule = Schedule::new(kind, timing, start + timing.initial_delay, start, false);
        for runs in 1..10_000 {
            let (now, age) = (schedule.due(), (schedule.due() - start).as_secs_f64());
            if schedule.record(Some(healthy.contains(&age)), now) == Some(wanted) {
                return (age, runs);
            }
        }
        panic!("no verdict");
    }

    #[test]
    fn readiness_is_noticed_long_before_the_next_period() {
        let (age, runs) = first_verdict(Kind::Readiness, &Probe::default(), 0.2..f64::MAX, true);
        assert!(age < 0.35 && runs < 8, "{age} s, {runs} runs");
    }

    #[test]
    fn a_probe_that_has_passed_fails_after_exactly_its_threshold() {
        assert_eq!(
            first_verdict(Kind::Liveness, &Probe::default(), 0.0..5.0, false),
            (30.0, 4)
        );
    }

    #[test]
    fn further_successes_are_a_period_apart() {
        let probe = Probe {
            success_threshold: Some(3),
            ..Default::default()
        };
        assert_eq!(
            first_verdict(Kind::Readiness, &probe, 0.0..f64::MAX, true),
            (20.0, 3)
        );
    }

    #[test]
    fn passing_probes_keep_their_period_and_fall_due_together() {
        let (start, timing) = (Instant::now(), Timing::of(&Probe::default()));
        for first in [10, 240].map(|millis| start + Duration::from_millis(millis)) {
            let mut schedule = Schedule::new(Kind::Liveness, timing, first, start, false);
            for periods in 1..4 {
                schedule.record(Some(true), schedule.due());
                assert_eq!(schedule.due(), start + timing.period * periods + BEAT);
            }
        }
    }

    proptest! {
        #[test]
        fn a_probe_that_never_passes_kills_no_sooner_than_upstream(delay in 0..60, period in 1..30, threshold in 1..10, is_startup: bool) {
            let probe = Probe { initial_delay_seconds: Some(delay), period_seconds: Some(period), failure_threshold: Some(threshold), ..Default::default() };
            let (age, _) = first_verdict(if is_startup { Kind::Startup } else { Kind::Liveness }, &probe, 0.0..0.0, false);
            prop_assert_eq!(age, f64::from(delay + threshold * period));
        }
    }
}
