//! A wait makes its check, however slow the machine is.

use std::time::{Duration, Instant};

use blackbox::{holds_for, within};

#[test]
#[should_panic(expected = "in vain for: the impossible")]
fn a_wait_that_runs_out_names_what_it_waited_for() {
    within(Duration::ZERO, "the impossible", || false);
}

#[test]
#[should_panic(expected = "no longer true")]
fn what_must_hold_is_checked_at_the_end_of_the_span() {
    let span = Duration::from_millis(20);
    let start = Instant::now();
    holds_for(span, "an early time", || start.elapsed() < span);
}
