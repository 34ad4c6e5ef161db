//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take that has no limit of its own. The machine may be small and busy.
pub(crate) fn patience() -> Duration {
    seconds(std::env::var("PATIENCE").map_or(120, |value| {
        value.parse().expect("whole seconds in PATIENCE")
    }))
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Asks until there is an answer: often at first, then less so, since asking may cost a process.
#[track_caller]
pub(crate) fn poll<T>(limit: Duration, what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let late = start.elapsed() > limit;
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(!late, "waited {limit:?} in vain for: {what}");
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(50), seconds(1)));
    }
}

/// Waits for a value.
#[track_caller]
pub fn wait_for<T>(what: &str, ask: impl FnMut() -> Option<T>) -> T {
    poll(patience(), what, ask)
}

#[track_caller]
pub fn eventually(what: &str, check: impl FnMut() -> bool) {
    within(patience(), what, check);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut check: impl FnMut() -> bool) {
    poll(limit, what, || check().then_some(()));
}

/// Checks again and again that something stays true: the only way to show that nothing happens.
#[track_caller]
pub fn holds_for(span: Duration, what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < span {
        assert!(
            check(),
            "no longer true after {:?}: {what}",
            start.elapsed()
        );
        sleep(Duration::from_millis(500));
    }
}
