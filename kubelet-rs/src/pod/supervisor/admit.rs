//! Takes new pods through admission, and keeps those pending that have to wait for another pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::time::Instant;

use super::Supervisor;
use super::pending_pod::PendingPod;
use super::task_handle::{TaskHandle, TaskStage};
use crate::admission::{Decision, Rejection};
use crate::ids::PodUid;
use crate::pod::pending::PendingReason;
use crate::pod_store::{KillRequest, PodKillReason};
use crate::sources::PodSet;
use crate::spec::PodExt;
use crate::spec::api_values::EventReason;

enum AdmissionOutcome {
    Admitted,
    /// A rejected pod gets a task too, which reports its status.
    Rejected(Rejection),
    Pending(PendingReason),
    RetryAt(Instant),
}

impl Supervisor {
    /// Admits the desired pods that have no task yet. Returns when to try the pending ones again.
    pub(super) fn admit_new_pods(
        &mut self,
        desired: &BTreeMap<&PodUid, &Arc<Pod>>,
        api_pods: &PodSet,
    ) -> Option<Instant> {
        let node = self.inputs.node.borrow_and_update().clone();
        let mut new_pods: Vec<_> = desired
            .iter()
            .filter(|(uid, _)| !self.handles.contains_key(**uid))
            .map(|(_, pod)| Arc::clone(pod))
            .collect();
        // Pods that already run get their resources first, and then the oldest.
        new_pods.sort_by_key(|pod| {
            (
                !self.was_admitted(pod),
                pod.metadata.creation_timestamp.clone(),
            )
        });
        self.admission
            .retain_candidates(|uid| desired.contains_key(uid));
        self.pending.retain(|uid, _| desired.contains_key(uid));
        self.release_overdue_pods();
        self.record_recreated_pods(desired);

        let mut retry_times = Vec::new();
        for pod in new_pods {
            if self.was_admitted(&pod)
                || pod.is_terminal()
                || pod.metadata.deletion_timestamp.is_some()
            {
                let allocated = self.admission.readmit(&pod);
                let rejection = self.restore_placement(&allocated);
                self.spawn_desired(allocated, rejection, api_pods);
                continue;
            }
            match self.try_admit(&pod, node.as_deref()) {
                AdmissionOutcome::Admitted => self.spawn_desired(pod, None, api_pods),
                AdmissionOutcome::Rejected(rejection) => {
                    self.spawn_desired(pod, Some(rejection), api_pods)
                }
                AdmissionOutcome::Pending(reason) => {
                    let context = self.context.clone();
                    retry_times.extend(self.pending_pod(&pod).report(context, &pod, reason));
                }
                AdmissionOutcome::RetryAt(time) => retry_times.push(time),
            }
        }
        retry_times.extend(self.handles.values().filter_map(TaskHandle::overdue_at));
        let deadlines = self
            .pending
            .values()
            .filter_map(|pending| pending.resources_deadline);
        retry_times.extend(deadlines.filter(|deadline| *deadline > Instant::now()));
        retry_times.into_iter().min()
    }

    /// A pod that cannot be placed again is rejected only if the runtime has nothing of it.
    fn restore_placement(&self, pod: &Pod) -> Option<Rejection> {
        let rejection = self.admission.restore_placement(pod).err()?;
        if !self.inputs.runtime_pods.contains_key(&pod.pod_uid()) {
            return Some(rejection);
        }
        let _span = pod.span().entered();
        let message = format!("The pod goes on in the shared pool. {}", rejection.message);
        (self.context.recorder).pod_rejected(pod, &rejection.reason, &message);
        None
    }

    /// Whether the previous kubelet has admitted the pod.
    fn was_admitted(&self, pod: &Pod) -> bool {
        pod.pod_status().start_time.is_some()
            || self.inputs.runtime_pods.contains_key(&pod.pod_uid())
    }

    /// Upstream stops counting a pod as soon as its source drops it. Here it counts until it is overdue, since its
    /// memory is still in use.
    fn release_overdue_pods(&mut self) {
        for (uid, handle) in &mut self.handles {
            if handle
                .overdue_at()
                .is_some_and(|time| time <= Instant::now())
            {
                let _span = handle.updates.borrow().pod.span().entered();
                tracing::warn!("a pod has not stopped in time; new pods no longer wait for it");
                handle.stage = TaskStage::Overdue;
                self.admission.release(uid);
            }
        }
    }

    /// A static pod whose manifest is put back has the same UID, and so the same directory and cgroup. It has to wait
    /// until the old task has removed those.
    fn record_recreated_pods(&mut self, desired: &BTreeMap<&PodUid, &Arc<Pod>>) {
        for (uid, handle) in &mut self.handles {
            if let Some(pod) = desired.get(uid)
                && handle.updates.borrow().source_state.is_gone()
                && !handle.recorded_recreation
            {
                handle.recorded_recreation = true;
                let _span = pod.span().entered();
                let message = "It starts again once its last run has been taken down";
                self.context
                    .recorder
                    .pod_normal(pod, EventReason::WaitingForPod, message);
            }
        }
    }

    fn try_admit(&mut self, pod: &Arc<Pod>, node: Option<&Node>) -> AdmissionOutcome {
        let mut terminating = self
            .handles
            .values()
            .filter(|handle| handle.overdue_at().is_some());
        let last_overdue_at = terminating.clone().filter_map(TaskHandle::overdue_at).max();
        // As upstream's `allowPodStart`: only static pods wait for their name. A deletion by force must free the name
        // of an API pod at once.
        if pod.is_static() && terminating.any(|handle| handle.full_name() == pod.full_name()) {
            return AdmissionOutcome::Pending(PendingReason::NameInUse);
        }
        let known_deadline = self
            .pending
            .get(&pod.pod_uid())
            .and_then(|pending| pending.resources_deadline);
        let resources_deadline = last_overdue_at.map(|time| known_deadline.unwrap_or(time));
        let may_wait = resources_deadline.is_some_and(|deadline| deadline > Instant::now());
        let node_state = self.context.node_state();
        match self.admission.admit(pod, node, &node_state, may_wait) {
            Decision::Admit => AdmissionOutcome::Admitted,
            Decision::Reject(rejection) => AdmissionOutcome::Rejected(rejection),
            Decision::Unsupported(message) => {
                AdmissionOutcome::Pending(PendingReason::UnsupportedField(message))
            }
            Decision::Preempt(victims) => {
                for uid in victims {
                    self.kill_pod(&uid, preemption());
                }
                self.pending_pod(pod).resources_deadline = None;
                AdmissionOutcome::Pending(PendingReason::ResourcesInUse)
            }
            Decision::WaitForResources => {
                self.pending_pod(pod).resources_deadline = resources_deadline;
                AdmissionOutcome::Pending(PendingReason::ResourcesInUse)
            }
            Decision::WaitForNode => AdmissionOutcome::Pending(PendingReason::NodeUnknown),
            Decision::RetryAt(time) => AdmissionOutcome::RetryAt(time),
        }
    }

    fn pending_pod(&mut self, pod: &Pod) -> &mut PendingPod {
        self.pending
            .entry(pod.pod_uid())
            .or_insert_with(PendingPod::new)
    }
}

fn preemption() -> KillRequest {
    KillRequest {
        reason: PodKillReason::Preemption,
        annotations: None,
        message: "Preempted in order to admit critical pod".to_owned(),
        max_grace_seconds: None,
        is_disruption: true,
    }
}
