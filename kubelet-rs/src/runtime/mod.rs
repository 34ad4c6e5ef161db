//! The container runtime, through CRI.

mod calls;
mod client;
mod containerd;
mod event_stream;
mod images;
pub(crate) mod labels;
pub(crate) mod logs;
mod observed;
mod outage;
mod remote;
pub(crate) mod service;
mod termination;
pub(crate) mod translate;
mod watcher;

pub(crate) use client::{Error, Runtime};
pub(crate) use images::{Images, Keyring, Reference};
pub(crate) use k8s_cri::v1 as cri;
pub(crate) use observed::{Instance, Observed, Sandbox};
pub(crate) use outage::Outage;
pub(crate) use watcher::{Inventory, News, Resident, Watch, watch};
