//! Waiting on conditions.

use std::cell::Cell;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::env_number;
use crate::expected_failure::assert_that;
use crate::missing_value::discard_if_incomplete;

pub(crate) const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// Set while a check runs that is meant to fail.
    pub(crate) static EXPECTS_FAILURE: Cell<bool> = const { Cell::new(false) };
}

fn configured_timeout() -> Duration {
    seconds(env_number("PATIENCE", 120))
}

/// The timeout of a wait that names none. It is long, since the machine may be small and busy. A check that is meant to
/// fail gets a sixth of it, because it always waits to the end.
pub fn default_timeout() -> Duration {
    if EXPECTS_FAILURE.get() {
        configured_timeout() / 6
    } else {
        configured_timeout()
    }
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Retries until an attempt returns a value, at growing intervals. The last attempt begins after the timeout.
fn poll<T>(
    timeout: Duration,
    max_interval: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        let timed_out = start.elapsed() > timeout;
        let answer = discard_if_incomplete(&mut attempt);
        if answer.is_some() || timed_out {
            return answer;
        }
        sleep((start.elapsed() / 4).clamp(MIN_POLL_INTERVAL, max_interval));
    }
}

/// Waits for something that the test checks. A timeout counts as a failed assertion.
#[track_caller]
pub(crate) fn poll_or_fail<T>(
    timeout: Duration,
    max_interval: Duration,
    what: &str,
    attempt: impl FnMut() -> Option<T>,
) -> T {
    match poll(timeout, max_interval, attempt) {
        Some(answer) => answer,
        None => panic!("assertion failed: waited {timeout:?} in vain for: {what}"),
    }
}

/// Waits for something that the harness needs in order to go on. A timeout is not a failed assertion, so it does not
/// satisfy `must_fail`.
#[track_caller]
pub fn wait_for_prerequisite<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match poll(configured_timeout(), seconds(1), attempt) {
        Some(answer) => answer,
        None => panic!("cannot go on without {what}"),
    }
}

/// Waits for a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    poll_or_fail(default_timeout(), seconds(1), what, attempt)
}

#[track_caller]
pub fn eventually(what: &str, check: impl FnMut() -> bool) {
    within(default_timeout(), what, check);
}

#[track_caller]
pub fn within(timeout: Duration, what: &str, mut check: impl FnMut() -> bool) {
    poll_or_fail(timeout, seconds(1), what, || check().then_some(()));
}

/// Checks repeatedly that something stays true, to show that nothing happens. The last check begins after `duration`,
/// however slow the others were.
#[track_caller]
pub fn holds_for(duration: Duration, what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        assert_that(check(), format!("no longer true after {elapsed:?}: {what}"));
        if elapsed >= duration {
            return;
        }
        sleep(duration.saturating_sub(start.elapsed()).min(seconds(1)));
    }
}
