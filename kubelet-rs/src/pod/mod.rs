//! One pod's life. `state` holds what is known, `plan` and `status` are pure functions of it, `work` acts, and `task`
//! drives the four. `supervisor` gives each pod its task.

mod context;
mod orphan;
mod plan;
mod report;
mod state;
mod status;
mod supervisor;
mod task;
mod turns;
mod waiting;
mod work;

pub(crate) use context::Context;
pub(crate) use supervisor::{Inputs, SYNC_LOOP, Supervisor};
pub(crate) use turns::Turns;
pub(crate) use waiting::announce_new_pods;
