//! The lifecycle of a pod.
//!
//! `state` holds what is known of one pod. `plan` and `status` are pure functions of it, `executor` carries out the
//! planned actions, and `task` drives all four. `supervisor` gives each pod its task.

mod action;
mod context;
mod counters;
mod executor;
mod orphan;
mod pending;
mod plan;
mod resize_events;
mod sandbox_limiter;
mod state;
mod status;
mod status_reporter;
mod supervisor;
mod task;

pub(crate) use context::PodContext;
pub(crate) use pending::report_waiting_for_runtime;
pub(crate) use sandbox_limiter::SandboxLimiter;
pub(crate) use supervisor::{SYNC_LOOP, Supervisor, SupervisorInputs};
