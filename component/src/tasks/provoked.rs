//! Faults on request, so that supervision can be tested. A release build has none.

/// It holds `panic:TASK` or `stall:TASK`.
const VARIABLE: &str = "DEBUG_TASK_FAULT";

#[derive(PartialEq)]
pub(super) enum Fault {
    Panic,
    /// The task never begins, and counts as overdue from the start.
    Stall,
}

pub(super) fn fault(task: &str) -> Option<Fault> {
    if !cfg!(debug_assertions) {
        return None;
    }
    match std::env::var(VARIABLE).ok()?.split_once(':')? {
        ("panic", name) if name == task => Some(Fault::Panic),
        ("stall", name) if name == task => Some(Fault::Stall),
        _ => None,
    }
}

/// Panics if that is the fault asked for.
pub(super) fn strike(task: &str) -> Option<Fault> {
    let fault = fault(task);
    assert!(fault != Some(Fault::Panic), "{VARIABLE} asks for a panic");
    fault
}
