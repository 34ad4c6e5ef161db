//! Dynamic resource allocation (DRA): has drivers prepare the ResourceClaims of pods, and gives their devices to
//! containers.

mod checkpoint;
mod claim;
mod drivers;
mod error;
mod health;
mod manager;
mod metrics;
mod protocol;
mod slices;
mod state;

pub(crate) use self::checkpoint::read_checkpoint;
pub(crate) use self::error::Error;
pub(crate) use self::manager::DraManager;
pub(crate) use self::state::ClaimInfo;
