//! Tells of a pod that has not been taken up yet: by its status, by an event, and to `explain`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use tokio::sync::watch;

use super::Context;
use super::report::{Report, Reporter};
use crate::registry::Snapshot;
use crate::sources::{PodSet, mirror};
use crate::spec::PodExt;

/// Why a pod waits.
#[derive(Clone, PartialEq)]
pub(super) struct Wait {
    pub(super) reason: &'static str,
    pub(super) message: String,
}

impl Wait {
    pub(super) fn for_runtime() -> Self {
        Self {
            reason: "WaitingForRuntime",
            message: "The container runtime does not say what it has of the pod".to_owned(),
        }
    }
}

/// Tells of the API's new pods for as long as the runtime cannot be listed, and so none gets a task.
pub(crate) async fn announce_new_pods(
    context: &Arc<Context>,
    mut pods: watch::Receiver<PodSet>,
) -> Infallible {
    let mut announcements = HashMap::new();
    loop {
        let mut new = pods.borrow_and_update().pods.clone();
        new.retain(|_, pod| {
            pod.pod_status().start_time.is_none() && !pod.has_finished() && !mirror::is_mirror(pod)
        });
        announcements.retain(|uid, _| new.contains_key(uid));
        for (uid, pod) in new {
            let announcement = announcements
                .entry(uid)
                .or_insert_with(|| Announcement::new(context.clone(), &pod));
            announcement.tell(&pod, Wait::for_runtime());
        }
        if pods.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

/// Dropping it withdraws the pod. Its task then replaces the status.
pub(super) struct Announcement {
    context: Arc<Context>,
    uid: String,
    told: Option<Wait>,
    reporter: Reporter,
}

impl Announcement {
    pub(super) fn new(context: Arc<Context>, pod: &Pod) -> Self {
        context.recorder.journal.open(pod.pod_uid());
        Self {
            reporter: Reporter::spawn(&context, pod.pod_uid()),
            uid: pod.pod_uid().to_owned(),
            told: None,
            context,
        }
    }

    /// The status gets no start time, since that would mark the pod as admitted.
    pub(super) fn tell(&mut self, pod: &Arc<Pod>, wait: Wait) {
        if self.told.as_ref() == Some(&wait) {
            return;
        }
        let context = &self.context;
        context.recorder.warning(pod, wait.reason, &wait.message);
        let status = PodStatus {
            phase: Some("Pending".to_owned()),
            reason: Some(wait.reason.to_owned()),
            message: Some(wait.message.clone()),
            ..pod.pod_status().clone()
        };
        let wanted = Arc::new(Pod {
            status: Some(status),
            ..Pod::clone(pod)
        });
        context.registry.publish(Snapshot {
            pod: wanted.clone(),
            observed: Arc::default(),
            cgroup: None,
            is_released: true,
            is_removed: false,
            next_try: None,
        });
        // A static pod gets its mirror once it is admitted.
        self.reporter.send((!pod.is_static()).then(|| Report {
            published: pod.clone(),
            wanted,
            then_delete: false,
        }));
        self.told = Some(wait);
    }
}

impl Drop for Announcement {
    fn drop(&mut self) {
        self.context.registry.withdraw(&self.uid);
        self.context.recorder.journal.close(&self.uid);
    }
}
