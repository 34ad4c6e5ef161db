//! Handles a read of a missing value, such as the restart count of a pod with no status.
//!
//! A default value could make a check pass by accident. So inside a wait the attempt is retried, and elsewhere it
//! panics.

use std::cell::Cell;
use std::fmt::Display;

/// Whether this thread is in an attempt of a wait, and whether that attempt has read a missing value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadState {
    OutsideWait,
    Complete,
    Incomplete,
}

thread_local!(static READ_STATE: Cell<ReadState> = const { Cell::new(ReadState::OutsideWait) });

/// Restores the state of the enclosing wait, also after a panic.
struct RestoreReadState(ReadState);

impl Drop for RestoreReadState {
    fn drop(&mut self) {
        READ_STATE.set(self.0);
    }
}

/// Runs one attempt of a wait, and discards its result if it read a missing value.
pub(crate) fn discard_if_incomplete<T>(attempt: impl FnOnce() -> Option<T>) -> Option<T> {
    let _restore = RestoreReadState(READ_STATE.replace(ReadState::Complete));
    let answer = attempt();
    answer.filter(|_| READ_STATE.get() == ReadState::Complete)
}

/// Unwraps the value. If it is missing, this panics, or inside a wait returns a placeholder and discards the attempt.
#[track_caller]
pub(crate) fn required<T: Default>(value: Option<T>, what: impl Display) -> T {
    if let Some(value) = value {
        return value;
    }
    if READ_STATE.get() == ReadState::OutsideWait {
        panic!("{what} is absent");
    }
    READ_STATE.set(ReadState::Incomplete);
    T::default()
}
