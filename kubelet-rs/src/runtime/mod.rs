//! The container runtime, through CRI.

mod client;
pub(crate) mod labels;
pub(crate) mod logs;
mod observed;
mod termination;

pub(crate) use client::{Error, Runtime, unix_channel};
pub(crate) use k8s_cri::v1 as cri;
pub(crate) use observed::{Instance, Observed, Sandbox};
