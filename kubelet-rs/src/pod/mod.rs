//! One pod's life.

pub(crate) mod downward;
pub(crate) mod expand;
mod folders;
mod registry;
pub(crate) mod spec;

pub(crate) use folders::{LogFolder, PodFolder};
pub(crate) use registry::{Registry, Snapshot};
pub(crate) use spec::PodExt;
