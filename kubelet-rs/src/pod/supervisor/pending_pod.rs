//! The supervisor's record of a pod that waits for admission.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use crate::pod::context::PodContext;
use crate::pod::pending::{PendingReason, PendingReporter};

/// A shorter wait is not worth a status and an event.
const PENDING_REPORT_DELAY: Duration = Duration::from_secs(2);

pub(super) struct PendingPod {
    report_at: Instant,
    reporter: Option<PendingReporter>,
    /// When the pod stops waiting for terminating pods to free their resources. It is set once, so pods that begin to
    /// terminate later do not extend the wait.
    pub(super) resources_deadline: Option<Instant>,
}

impl PendingPod {
    pub(super) fn new() -> Self {
        Self {
            report_at: Instant::now() + PENDING_REPORT_DELAY,
            reporter: None,
            resources_deadline: None,
        }
    }

    /// Reports why the pod waits. If it is too early for that, this returns when to call again.
    pub(super) fn report(
        &mut self,
        context: Arc<PodContext>,
        pod: &Arc<Pod>,
        reason: PendingReason,
    ) -> Option<Instant> {
        if Instant::now() < self.report_at {
            return Some(self.report_at);
        }
        let reporter = self
            .reporter
            .get_or_insert_with(|| PendingReporter::new(context, pod));
        reporter.report(pod, reason);
        None
    }
}
