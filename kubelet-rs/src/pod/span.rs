//! The tracing span that names the pod on every log line about it.

use k8s_openapi::api::core::v1::Pod;
use tracing::Span;

use crate::spec::PodExt;

/// The span has no parent, so that a line never names the pod twice.
pub(super) fn pod_span(pod: &Pod) -> Span {
    tracing::info_span!(parent: None, "pod", pod = pod.full_name(), uid = pod.pod_uid())
}
