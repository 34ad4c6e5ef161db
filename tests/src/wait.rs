//! Waiting on conditions.

use std::cell::Cell;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::absent::unless_absent;
use crate::expected_failure::assert_that;
use crate::knob;

pub(crate) const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

thread_local! {
    /// Set while a check runs that is meant to fail.
    pub(crate) static EXPECTS_FAILURE: Cell<bool> = const { Cell::new(false) };
}

fn full_patience() -> Duration {
    seconds(knob("PATIENCE", 120))
}

/// How long anything may take that has no limit of its own. The machine may be small and busy.
/// A check that is meant to fail gets a sixth of it, since it uses all that it gets.
pub fn patience() -> Duration {
    if EXPECTS_FAILURE.get() {
        full_patience() / 6
    } else {
        full_patience()
    }
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Asks until there is an answer: often at first, then less so. The last try begins after the limit.
fn poll<T>(
    limit: Duration,
    longest_pause: Duration,
    mut ask: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        let is_late = start.elapsed() > limit;
        let answer = unless_absent(&mut ask);
        if answer.is_some() || is_late {
            return answer;
        }
        sleep((start.elapsed() / 4).clamp(SHORTEST_PAUSE, longest_pause));
    }
}

/// A wait of the test's own. If it runs out, that is a failed assertion.
#[track_caller]
pub(crate) fn await_answer<T>(
    limit: Duration,
    longest_pause: Duration,
    what: &str,
    ask: impl FnMut() -> Option<T>,
) -> T {
    match poll(limit, longest_pause, ask) {
        Some(answer) => answer,
        None => panic!("assertion failed: waited {limit:?} in vain for: {what}"),
    }
}

/// Waits for something that the harness needs in order to go on. If it never comes, no check has been made.
#[track_caller]
pub(crate) fn prerequisite<T>(what: &str, ask: impl FnMut() -> Option<T>) -> T {
    match poll(full_patience(), seconds(1), ask) {
        Some(answer) => answer,
        None => panic!("cannot go on without {what}"),
    }
}

/// Waits for a value.
#[track_caller]
pub fn wait_for<T>(what: &str, ask: impl FnMut() -> Option<T>) -> T {
    await_answer(patience(), seconds(1), what, ask)
}

#[track_caller]
pub fn eventually(what: &str, check: impl FnMut() -> bool) {
    within(patience(), what, check);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut check: impl FnMut() -> bool) {
    await_answer(limit, seconds(1), what, || check().then_some(()));
}

/// Checks again and again that something stays true: the only way to show that nothing happens.
/// The last check begins after the span, however slow the others were.
#[track_caller]
pub fn holds_for(span: Duration, what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        assert_that(check(), format!("no longer true after {elapsed:?}: {what}"));
        if elapsed >= span {
            return;
        }
        sleep(span.saturating_sub(start.elapsed()).min(seconds(1)));
    }
}
