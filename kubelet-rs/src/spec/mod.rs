//! What a Pod object says, and what follows from that alone.

mod container;
pub(crate) mod demand;
mod directories;
pub(crate) mod downward;
pub(crate) mod expand;
mod pod;
pub(crate) mod selector;
pub(crate) mod validation;

pub(crate) use self::container::{container_statuses, is_sidecar, plain_container};
pub(crate) use self::directories::{CONTAINER_LOG_LINKS, LogFolder, PodFolder};
pub(crate) use self::pod::{
    API_SOURCE, CONFIG_HASH, CONFIG_MIRROR, CONFIG_SEEN, CONFIG_SOURCE, FILE_SOURCE, PodExt,
    SYSTEM_CRITICAL_PRIORITY, dotted_sysctl, is_mid_resize, target_of, with_resources,
};
