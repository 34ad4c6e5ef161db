//! What follows from reading something that is not there, such as the restart count of a pod with no status.
//!
//! A default in its place would let a check pass by accident. So in a wait it means "not yet", and elsewhere it panics.

use std::cell::Cell;
use std::fmt::Display;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    OutsideWait,
    Complete,
    Incomplete,
}

thread_local!(static READING: Cell<Reading> = const { Cell::new(Reading::OutsideWait) });

/// Restores the state of the enclosing wait, also after a panic.
struct Restore(Reading);

impl Drop for Restore {
    fn drop(&mut self) {
        READING.set(self.0);
    }
}

/// One try of a wait. An answer that rests on something absent is no answer.
pub(crate) fn unless_absent<T>(ask: impl FnOnce() -> Option<T>) -> Option<T> {
    let _restore = Restore(READING.replace(Reading::Complete));
    let answer = ask();
    answer.filter(|_| READING.get() == Reading::Complete)
}

/// The value. If there is none, a wait gets a placeholder and discards its try.
#[track_caller]
pub(crate) fn required<T: Default>(value: Option<T>, what: impl Display) -> T {
    if let Some(value) = value {
        return value;
    }
    if READING.get() == Reading::OutsideWait {
        panic!("{what} is absent");
    }
    READING.set(Reading::Incomplete);
    T::default()
}
