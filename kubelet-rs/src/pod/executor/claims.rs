//! Has DRA drivers prepare and unprepare a pod's resource claims, and reports their failures.

use tokio_util::sync::CancellationToken;

use super::Executor;
use crate::retry;
use crate::spec::PodExt;
use crate::spec::api_values::EventReason;

impl Executor {
    /// Returns whether the pod may get its sandbox.
    pub(super) async fn prepare_claims(&self, terminating: &CancellationToken) -> bool {
        let prepared = self.context.dra.prepare(&self.pod, terminating).await;
        if let Err(error) = &prepared {
            let message =
                format!("Failed to prepare dynamic resources: prepare dynamic resources: {error}");
            self.pod_warning(EventReason::FailedPrepareDynamicResources, message);
        }
        prepared.is_ok() && !terminating.is_cancelled()
    }

    /// Returns once the drivers have succeeded, however long that takes.
    pub(in crate::pod) async fn unprepare_claims(&self) {
        let uid = self.pod.pod_uid();
        if !self.context.dra.has_claims(&uid) {
            return;
        }
        let report = |error| {
            let message = format!("Failed to unprepare dynamic resources: {error}");
            tracing::warn!("{message}");
            // An orphan's name may be unknown.
            if !self.pod.pod_name().is_empty() {
                self.pod_warning(EventReason::FailedUnprepareDynamicResources, message);
            }
        };
        retry::until_ok(|| self.context.dra.unprepare(&uid), report).await;
    }
}
