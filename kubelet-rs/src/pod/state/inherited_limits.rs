//! The pod-level limits, which apply to a container that has none of its own.

use k8s_openapi::api::core::v1::ResourceRequirements;

use crate::spec::resize::RESIZABLE_RESOURCES;
use crate::spec::resources;

/// One for each of [`RESIZABLE_RESOURCES`].
pub(super) type Limits = [Option<i64>; 2];

/// The pod-level limits as allocated, and as one container really has them.
#[derive(Clone, Copy, Debug)]
pub(super) struct InheritedLimits {
    pub(super) allocated: Limits,
    pub(super) actuated: Limits,
}

impl InheritedLimits {
    pub(super) fn new(pod_level: Option<&ResourceRequirements>) -> Self {
        Self {
            allocated: limits_of(pod_level),
            actuated: limits_of(pod_level),
        }
    }

    pub(super) fn allocate(&mut self, pod_level: Option<&ResourceRequirements>) {
        self.allocated = limits_of(pod_level);
    }

    pub(super) fn adopt(&mut self, pod_level: Option<&ResourceRequirements>) {
        self.actuated = limits_of(pod_level);
    }
}

fn limits_of(resources: Option<&ResourceRequirements>) -> Limits {
    RESIZABLE_RESOURCES.map(|name| resources::limit(resources, name))
}
