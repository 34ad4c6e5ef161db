//! The first read of a pod from the runtime, which has to succeed before the pod has a state.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use component::Backoff;
use k8s_openapi::api::core::v1::Pod;

use crate::pod::context::PodContext;
use crate::pod::pending::{PendingReason, PendingReporter};
use crate::runtime::RuntimePodStatus;
use crate::spec::PodExt;

pub(super) const OBSERVE_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
const PENDING_REPORT_DELAY: Duration = Duration::from_secs(10);

/// Retries until the read succeeds. Meanwhile a new pod is reported as waiting, and any other keeps its status.
pub(super) async fn first_observation(
    context: &Arc<PodContext>,
    pod: &Arc<Pod>,
    is_new: bool,
) -> RuntimePodStatus {
    let read = async {
        let mut backoff = OBSERVE_BACKOFF;
        let previous = RuntimePodStatus::default();
        loop {
            match context.runtime.pod_status(&pod.pod_uid(), &previous).await {
                Ok(runtime_status) => return runtime_status,
                Err(_) => backoff.wait().await,
            }
        }
    };
    tokio::select! {
        biased;
        runtime_status = read => runtime_status,
        never = report_pending(context, pod), if is_new => match never {},
    }
}

async fn report_pending(context: &Arc<PodContext>, pod: &Arc<Pod>) -> Infallible {
    tokio::time::sleep(PENDING_REPORT_DELAY).await;
    let mut reporter = PendingReporter::new(context.clone(), pod);
    reporter.report(pod, PendingReason::RuntimeUnavailable);
    std::future::pending().await
}
