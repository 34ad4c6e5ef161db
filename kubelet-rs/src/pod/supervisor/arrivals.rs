//! Takes new pods through admission, and has those wait that another pod is in the way of.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::time::Instant;

use super::Supervisor;
use super::entry::{Entry, Stage};
use crate::admission::{Decision, Rejection};
use crate::pod::waiting::{Announcement, Wait};
use crate::registry::Failure;
use crate::sources::PodSet;
use crate::spec::PodExt;

/// A shorter wait is not worth a status and an event.
const ANNOUNCEMENT_DELAY: Duration = Duration::from_secs(2);

pub(super) struct WaitingPod {
    announce_at: Instant,
    announcement: Option<Announcement>,
    /// When the pods that were leaving as it began to wait for room are all overdue. It waits for no later ones.
    room_deadline: Option<Instant>,
}

enum Verdict {
    /// It gets a task, which reports the rejection if there is one.
    TakeUp(Option<Rejection>),
    Wait(Wait),
    AskAgainAt(Instant),
}

impl Supervisor {
    /// Returns when to try again the pods that have been put off.
    pub(super) fn admit(
        &mut self,
        wanted: &BTreeMap<&String, &Arc<Pod>>,
        api: &PodSet,
    ) -> Option<Instant> {
        let node = self.inputs.node.borrow_and_update().clone();
        let was_admitted = |pod: &Pod| {
            pod.pod_status().start_time.is_some()
                || self.inputs.inventory.contains_key(pod.pod_uid())
        };
        let mut new: Vec<_> = wanted
            .iter()
            .filter(|(uid, _)| !self.entries.contains_key(**uid))
            .map(|(_, pod)| (was_admitted(pod), Arc::clone(pod)))
            .collect();
        new.sort_by_key(|(was_admitted, pod)| {
            (!was_admitted, pod.metadata.creation_timestamp.clone())
        });
        self.admission
            .forget_all_but(|uid| wanted.contains_key(&uid.to_owned()));
        self.waiting.retain(|uid, _| wanted.contains_key(uid));
        self.give_up_on_overdue_pods();
        self.tell_of_returned_pods(wanted);

        let mut times = Vec::new();
        for (was_admitted, pod) in new {
            if was_admitted || pod.has_finished() || pod.metadata.deletion_timestamp.is_some() {
                let granted = self.admission.readmit(&pod);
                self.spawn_wanted(granted, None, api);
                continue;
            }
            match self.consider(&pod, node.as_deref()) {
                Verdict::TakeUp(rejection) => self.spawn_wanted(pod, rejection, api),
                Verdict::Wait(wait) => times.extend(self.announce(&pod, wait)),
                Verdict::AskAgainAt(time) => times.push(time),
            }
        }
        times.extend(self.entries.values().filter_map(Entry::overdue_at));
        let deadlines = self
            .waiting
            .values()
            .filter_map(|waiting| waiting.room_deadline);
        times.extend(deadlines.filter(|deadline| *deadline > Instant::now()));
        times.into_iter().min()
    }

    /// Upstream never counts a pod that its source has dropped. We do for a while, since its memory is still in use.
    fn give_up_on_overdue_pods(&mut self) {
        for (uid, entry) in &mut self.entries {
            if entry
                .overdue_at()
                .is_some_and(|time| time <= Instant::now())
            {
                let pod = entry.full_name();
                tracing::warn!(
                    pod,
                    uid,
                    "a pod has not stopped in time; new pods no longer wait for it"
                );
                entry.stage = Stage::Overdue;
                self.admission.release(uid);
            }
        }
    }

    /// A manifest that is put back gives the same UID, and so the same folder and cgroup. Those must go first.
    fn tell_of_returned_pods(&mut self, wanted: &BTreeMap<&String, &Arc<Pod>>) {
        for (uid, entry) in &mut self.entries {
            if let Some(pod) = wanted.get(uid)
                && entry.assignment.borrow().removed
                && !std::mem::replace(&mut entry.is_wanted_back, true)
            {
                let message = "It starts again once its last run has been taken down";
                self.context.recorder.normal(pod, "WaitingForPod", message);
            }
        }
    }

    fn consider(&mut self, pod: &Arc<Pod>, node: Option<&Node>) -> Verdict {
        let wait = |reason, message: &str| {
            let message = message.to_owned();
            Verdict::Wait(Wait { reason, message })
        };
        let mut leaving = self
            .entries
            .values()
            .filter(|entry| entry.overdue_at().is_some());
        let last_overdue_at = leaving.clone().filter_map(Entry::overdue_at).max();
        let known_deadline = self
            .waiting
            .get(pod.pod_uid())
            .and_then(|waiting| waiting.room_deadline);
        let room_deadline = last_overdue_at.map(|time| known_deadline.unwrap_or(time));
        let room_is_coming = room_deadline.is_some_and(|deadline| deadline > Instant::now());
        // As upstream's `allowPodStart`: a deletion by force must free the name of any other pod.
        if pod.is_static() && leaving.any(|entry| entry.full_name() == pod.full_name()) {
            return wait(
                "WaitingForPod",
                "The static pod that it replaces has not stopped yet",
            );
        }
        let for_room = wait(
            "WaitingForPod",
            "It needs the resources or ports of a pod that has not stopped yet",
        );
        let facts = self.context.facts();
        match self.admission.consider(pod, node, &facts, room_is_coming) {
            Decision::Admit => Verdict::TakeUp(None),
            Decision::Reject(rejection) => Verdict::TakeUp(Some(rejection)),
            Decision::Unsupported(problem) => wait("UnsupportedField", &problem),
            Decision::Preempt(victims) => {
                victims.iter().for_each(|uid| self.fail(uid, preemption()));
                self.waiting_pod(pod).room_deadline = None;
                for_room
            }
            Decision::WaitForRoom => {
                self.waiting_pod(pod).room_deadline = room_deadline;
                for_room
            }
            Decision::WaitForNode => wait(
                "WaitingForNode",
                "The kubelet has no Node object to admit it by",
            ),
            Decision::AskAgainAt(time) => Verdict::AskAgainAt(time),
        }
    }

    fn waiting_pod(&mut self, pod: &Pod) -> &mut WaitingPod {
        let entry = self.waiting.entry(pod.pod_uid().to_owned());
        entry.or_insert_with(|| WaitingPod {
            announce_at: Instant::now() + ANNOUNCEMENT_DELAY,
            announcement: None,
            room_deadline: None,
        })
    }

    /// Returns when to call again, if it is too early.
    fn announce(&mut self, pod: &Arc<Pod>, wait: Wait) -> Option<Instant> {
        let context = self.context.clone();
        let waiting = self.waiting_pod(pod);
        if Instant::now() < waiting.announce_at {
            return Some(waiting.announce_at);
        }
        let new = || Announcement::new(context, pod);
        waiting.announcement.get_or_insert_with(new).tell(pod, wait);
        None
    }
}

fn preemption() -> Failure {
    Failure {
        reason: "Preempting",
        message: "Preempted in order to admit critical pod".to_owned(),
        grace_seconds: None,
        is_disruption: true,
    }
}
