//! One pod's life. `state` holds what is known, `plan` and `status` are pure functions of it, `work` acts, and `task`
//! drives the four. `supervisor` gives each pod its task.

mod context;
pub(crate) mod demand;
pub(crate) mod diagnosis;
pub(crate) mod downward;
pub(crate) mod expand;
mod folders;
mod orders;
mod orphan;
mod plan;
mod registry;
mod report;
#[cfg(test)]
mod simulation;
pub(crate) mod spec;
mod state;
mod status;
mod supervisor;
mod task;
mod work;

pub(crate) use context::Context;
pub(crate) use folders::{CONTAINER_LOG_LINKS, LogFolder, PodFolder};
pub(crate) use orders::Orders;
pub(crate) use registry::{Registry, Snapshot};
pub(crate) use report::delete_now;
pub(crate) use spec::PodExt;
pub(crate) use state::Failure;
pub(crate) use supervisor::{Inputs, Supervisor};
