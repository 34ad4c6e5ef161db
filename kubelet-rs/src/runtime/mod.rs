//! The container runtime, through CRI.

mod client;
mod containerd;
mod error;
mod images;
mod inspect;
pub(crate) mod labels;
mod lifecycle;
pub(crate) mod logs;
mod outage;
mod pleg;
mod pod_status;
mod remote;
pub(crate) mod service;
mod termination;
pub(crate) mod translate;

crate::grpc::generated_module!(cri, "runtime.v1");

pub(crate) use client::Runtime;
pub(crate) use error::Error;
pub(crate) use images::{
    ImageAccess, ImageManager, ImageReference, Keyring, PullRecords, PullingPod, Urgency,
};
pub(crate) use outage::OutageDetector;
pub(crate) use pleg::{Pleg, PlegEvent, RuntimePod, RuntimePods, start_pleg};
pub(crate) use pod_status::{
    ContainerInstance, RuntimePodStatus, SIGKILL_EXIT_CODE, SandboxStatus,
};
