//! What a Pod object says, and what follows from that alone.

pub(crate) mod api_values;
pub(crate) mod claims;
mod container;
mod directories;
pub(crate) mod downward_api;
pub(crate) mod expand;
mod known_fields;
pub(crate) mod node_selector;
mod pod;
pub(crate) mod pod_fields;
mod references;
pub(crate) mod resize;
pub(crate) mod resources;
pub(crate) mod restart_rules;
pub(crate) mod validation;

pub(crate) use self::container::{container_statuses, ephemeral_to_container, is_sidecar};
pub(crate) use self::directories::{CONTAINER_LOG_SYMLINK_DIR, PodDirectory, PodLogDirectory};
pub(crate) use self::pod::{
    API_SOURCE, CONFIG_HASH_ANNOTATION, CONFIG_MIRROR_ANNOTATION, CONFIG_SEEN_ANNOTATION,
    CONFIG_SOURCE_ANNOTATION, FILE_SOURCE, HTTP_SOURCE, PodExt, SYSTEM_CRITICAL_PRIORITY,
    UNKNOWN_FIELDS_ANNOTATION, normalize_sysctl_name, target_container_name,
};
pub(crate) use references::{claim_name, ephemeral_claim_name, pull_secret_names};
