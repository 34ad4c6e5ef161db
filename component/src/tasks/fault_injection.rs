//! Injects faults into tasks, so that supervision can be tested. It does nothing in a release build.

/// The environment variable, which holds `panic:TASK` or `stall:TASK`.
const FAULT_VARIABLE: &str = "DEBUG_TASK_FAULT";

#[derive(PartialEq)]
pub(super) enum Fault {
    Panic,
    /// The task never runs, and counts as stalled at the first check.
    Stall,
}

pub(super) fn requested_fault(task: &str) -> Option<Fault> {
    if !cfg!(debug_assertions) {
        return None;
    }
    match std::env::var(FAULT_VARIABLE).ok()?.split_once(':')? {
        ("panic", name) if name == task => Some(Fault::Panic),
        ("stall", name) if name == task => Some(Fault::Stall),
        _ => None,
    }
}

/// Panics if a panic is requested for the task. A stall is returned for the caller to carry out.
pub(super) fn inject(task: &str) -> Option<Fault> {
    let fault = requested_fault(task);
    assert!(
        fault != Some(Fault::Panic),
        "{FAULT_VARIABLE} asks for a panic"
    );
    fault
}
