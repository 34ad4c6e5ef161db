//! A wait runs its check at least once after its deadline, however slow the machine is.

use std::time::{Duration, Instant};

use blackbox::{holds_for, within};

#[test]
#[should_panic(expected = "in vain for: the impossible")]
fn a_wait_that_times_out_names_what_it_waited_for() {
    within(Duration::ZERO, "the impossible", || false);
}

#[test]
#[should_panic(expected = "no longer true")]
fn holds_for_checks_again_at_the_end_of_its_duration() {
    let span = Duration::from_millis(20);
    let start = Instant::now();
    holds_for(span, "an early time", || start.elapsed() < span);
}
