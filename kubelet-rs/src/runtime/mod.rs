//! The container runtime, through CRI.

mod client;
mod containerd;
mod error;
mod images;
mod inspect;
pub(crate) mod labels;
pub(crate) mod logs;
mod observed;
mod operations;
mod outage;
mod pleg;
mod remote;
pub(crate) mod service;
mod termination;
pub(crate) mod translate;

pub(crate) use client::Runtime;
pub(crate) use error::Error;
pub(crate) use images::{Images, Keyring, Reference};
pub(crate) use k8s_cri::v1 as cri;
pub(crate) use observed::{Instance, Observed, Sandbox};
pub(crate) use outage::Outage;
pub(crate) use pleg::{Inventory, News, Resident, Watch, watch};
