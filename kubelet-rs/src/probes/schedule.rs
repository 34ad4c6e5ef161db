//! When a probe runs, and when its results reach a threshold.

use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use tokio::time::Instant;

use super::results::{ProbeResult, ProbeType};

const FIRST_EARLY_ATTEMPT_DELAY: Duration = Duration::from_millis(50);
const EARLY_ATTEMPT_BACKOFF_FACTOR: f64 = 1.7;
/// Early attempts end about 14 s after the first attempt.
const MAX_EARLY_ATTEMPTS: i32 = 10;
/// Passing probes are aligned to this interval. Every probe period is a multiple of it.
const ALIGNMENT_INTERVAL: Duration = Duration::from_millis(250);

const DEFAULT_PERIOD_SECONDS: u32 = 10;
const DEFAULT_TIMEOUT_SECONDS: u32 = 1;
const DEFAULT_SUCCESS_THRESHOLD: u32 = 1;
const DEFAULT_FAILURE_THRESHOLD: u32 = 3;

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
        let or_default = |given: Option<i32>, default| {
            given
                .filter(|number| *number > 0)
                .map_or(default, i32::unsigned_abs)
        };
        let seconds = |given, default| Duration::from_secs(or_default(given, default).into());
        Self {
            initial_delay: seconds(probe.initial_delay_seconds, 0),
            period: seconds(probe.period_seconds, DEFAULT_PERIOD_SECONDS),
            timeout: seconds(probe.timeout_seconds, DEFAULT_TIMEOUT_SECONDS),
            success_threshold: or_default(probe.success_threshold, DEFAULT_SUCCESS_THRESHOLD),
            failure_threshold: or_default(probe.failure_threshold, DEFAULT_FAILURE_THRESHOLD),
        }
    }
}

/// Regular attempts run once per period. Until the probe first succeeds, early attempts run between them with a growing
/// delay, so that a container is seen to be up sooner. An early attempt that fails does not count.
pub(super) struct Schedule {
    timing: Timing,
    next_regular: Instant,
    /// Passing probes run at multiples of `ALIGNMENT_INTERVAL` after this time, which all probes share.
    alignment_origin: Instant,
    next_early: Option<Instant>,
    /// The number of early attempts so far, or `None` once there will be no more.
    early_attempts: Option<i32>,
    successes: u32,
    failures: u32,
}

impl Schedule {
    pub(super) fn new(
        kind: ProbeType,
        timing: Timing,
        first_attempt: Instant,
        alignment_origin: Instant,
        was_ready: bool,
    ) -> Self {
        // Upstream's first attempt comes up to a period later than ours. Ours counts as early for the probes that can
        // kill a container, so that none is killed sooner than under upstream.
        let begins_early = kind != ProbeType::Readiness;
        Self {
            timing,
            next_regular: if begins_early {
                first_attempt + timing.period
            } else {
                first_attempt
            },
            alignment_origin,
            next_early: begins_early.then_some(first_attempt),
            early_attempts: (kind != ProbeType::Liveness && !was_ready).then_some(0),
            successes: 0,
            failures: 0,
        }
    }

    pub(super) fn due(&self) -> Instant {
        self.next_early.unwrap_or(self.next_regular)
    }

    pub(super) fn is_early(&self) -> bool {
        self.next_early.is_some()
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timing.timeout
    }

    /// Records the result of the attempt that was due. Returns `Some(true)` at `successThreshold`, and `Some(false)` at
    /// `failureThreshold`.
    pub(super) fn record(&mut self, result: ProbeResult, now: Instant) -> Option<bool> {
        let was_early = self.next_early.take().is_some();
        if !was_early {
            self.next_regular = (self.next_regular + self.timing.period).max(now);
        }
        if result == ProbeResult::Success {
            self.early_attempts = None;
            if was_early {
                self.next_regular = now + self.timing.period;
            }
            self.next_regular = align(self.next_regular, self.alignment_origin);
            self.successes = self.successes.saturating_add(1);
            self.failures = 0;
            return (self.successes >= self.timing.success_threshold).then_some(true);
        }
        if let Some(attempts) = &mut self.early_attempts {
            *attempts += i32::from(was_early);
            let next = now
                + FIRST_EARLY_ATTEMPT_DELAY.mul_f64(EARLY_ATTEMPT_BACKOFF_FACTOR.powi(*attempts));
            self.next_early = Some(next)
                .filter(|next| *next < self.next_regular && *attempts < MAX_EARLY_ATTEMPTS);
        }
        if was_early || result == ProbeResult::Unknown {
            return None;
        }
        self.successes = 0;
        self.failures = self.failures.saturating_add(1);
        (self.failures >= self.timing.failure_threshold).then_some(false)
    }
}

/// Rounds `due` up to the alignment interval. Waking the process costs more than a probe does, so passing probes share
/// their wake-ups.
fn align(due: Instant, alignment_origin: Instant) -> Instant {
    alignment_origin
        + Duration::from_nanos_u128(
            (due - alignment_origin)
                .as_nanos()
                .next_multiple_of(ALIGNMENT_INTERVAL.as_nanos()),
        )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The age and the number of attempts at which the `wanted` threshold is first reached. The container is healthy
    /// while its age in seconds is within `healthy`.
    fn first_threshold(
        kind: ProbeType,
        probe: &Probe,
        healthy: std::ops::Range<f64>,
        wanted: bool,
    ) -> (f64, u32) {
        let start = Instant::now();
        let timing = Timing::of(probe);
        let mut schedule = Schedule::new(kind, timing, start + timing.initial_delay, start, false);
        for attempts in 1..10_000 {
            let now = schedule.due();
            let age = (now - start).as_secs_f64();
            let result = if healthy.contains(&age) {
                ProbeResult::Success
            } else {
                ProbeResult::Failure
            };
            if schedule.record(result, now) == Some(wanted) {
                return (age, attempts);
            }
        }
        panic!("no threshold was reached");
    }

    #[test]
    fn readiness_is_noticed_long_before_the_next_period() {
        let (age, attempts) =
            first_threshold(ProbeType::Readiness, &Probe::default(), 0.2..f64::MAX, true);
        assert!(age < 0.35 && attempts < 8, "{age} s, {attempts} attempts");
    }

    #[test]
    fn a_probe_that_has_passed_fails_after_exactly_its_threshold() {
        assert_eq!(
            first_threshold(ProbeType::Liveness, &Probe::default(), 0.0..5.0, false),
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
            first_threshold(ProbeType::Readiness, &probe, 0.0..f64::MAX, true),
            (20.0, 3)
        );
    }

    #[test]
    fn passing_probes_keep_their_period_and_are_aligned() {
        let start = Instant::now();
        let timing = Timing::of(&Probe::default());
        for first_attempt in [10, 240].map(|millis| start + Duration::from_millis(millis)) {
            let mut schedule =
                Schedule::new(ProbeType::Liveness, timing, first_attempt, start, false);
            for periods in 1..4 {
                schedule.record(ProbeResult::Success, schedule.due());
                assert_eq!(
                    schedule.due(),
                    start + timing.period * periods + ALIGNMENT_INTERVAL
                );
            }
        }
    }

    proptest! {
        #[test]
        fn a_probe_that_never_passes_kills_no_sooner_than_upstream(delay in 0..60, period in 1..30, threshold in 1..10, is_startup: bool) {
            let probe = Probe { initial_delay_seconds: Some(delay), period_seconds: Some(period), failure_threshold: Some(threshold), ..Default::default() };
            let (age, _) = first_threshold(if is_startup { ProbeType::Startup } else { ProbeType::Liveness }, &probe, 0.0..0.0, false);
            prop_assert_eq!(age, f64::from(delay + threshold * period));
        }
    }
}
