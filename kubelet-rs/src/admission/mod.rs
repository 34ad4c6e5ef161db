//! Whether a new pod may run here. This is the only writer of what is allocated.

mod fit;
mod placement;
mod preemption;
mod resize;
mod strain;
mod support;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::sync::watch;
use tokio::time::Instant;

use self::fit::Claim;
pub(crate) use self::support::unsupported;
use crate::config::Config;
use crate::machine::{Machine, Strain};
use crate::node::Facts;
use crate::spec::PodExt;
use crate::spec::demand::{self, Amounts, Qos};

/// The scheduler may have seen a change to the Node a moment before we do.
const SECOND_THOUGHTS: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rejection {
    pub(crate) reason: String,
    pub(crate) message: String,
}

pub(crate) enum Decision {
    Admit,
    Reject(Rejection),
    /// It asks for what is not built. If it failed for that, its controller would make new ones without end.
    Unsupported(String),
    /// Stop the pods with these UIDs, and ask again.
    Preempt(Vec<String>),
    WaitForNode,
    /// Ask again when a pod has stopped.
    WaitForRoom,
    AskAgainAt(Instant),
}

pub(crate) struct Admission {
    config: Arc<Config>,
    machine: Arc<Machine>,
    strain: watch::Receiver<Strain>,
    is_standalone: bool,
    /// By UID.
    claims: HashMap<String, Claim>,
    doubted_since: HashMap<String, Instant>,
    burstable_millicores: watch::Sender<i64>,
}

fn reject(reason: &str, message: impl Into<String>) -> Result<(), Rejection> {
    Err(Rejection {
        reason: reason.to_owned(),
        message: message.into(),
    })
}

impl Admission {
    pub(crate) fn new(
        config: Arc<Config>,
        machine: Arc<Machine>,
        strain: watch::Receiver<Strain>,
        is_standalone: bool,
    ) -> Self {
        let (claims, doubted_since) = Default::default();
        Self {
            config,
            machine,
            strain,
            is_standalone,
            claims,
            doubted_since,
            burstable_millicores: watch::Sender::new(-1),
        }
    }

    pub(crate) fn burstable_millicores(&self) -> watch::Receiver<i64> {
        self.burstable_millicores.subscribe()
    }

    /// `room_is_coming` says that a pod is stopping which the scheduler already counts as gone.
    pub(crate) fn consider(
        &mut self,
        pod: &Arc<Pod>,
        node: Option<&Node>,
        facts: &Facts,
        room_is_coming: bool,
    ) -> Decision {
        if let Some(problem) = unsupported(pod) {
            return Decision::Unsupported(problem);
        }
        let strain = *self.strain.borrow();
        if let Err(rejection) = support::check(pod, &self.config, &self.machine, facts)
            .and_then(|()| strain::check(pod, strain))
        {
            return Decision::Reject(rejection);
        }
        // Static pods never wait for the API server, and go by the node as it would register.
        let own = crate::node::initial_object(&self.config);
        let Some(node) = node.or((pod.is_static() || self.is_standalone).then_some(&own)) else {
            return Decision::WaitForNode;
        };
        let (claim, allocatable) = (Claim::of(pod), self.allocatable(node));
        let (room, placement) = (
            fit::check(&claim, self.claims.values(), &allocatable),
            placement::check(pod, node),
        );
        if room.is_err() && placement.is_ok() {
            if room_is_coming {
                return Decision::WaitForRoom;
            } else if fit::check_ports(&claim, self.claims.values()).is_ok()
                && let Some(victims) = preemption::victims(&claim, &self.claims, &allocatable)
            {
                return Decision::Preempt(victims);
            }
        }
        let outcome = room.and(placement);
        let Err(rejection) = outcome else {
            self.hold(pod);
            return Decision::Admit;
        };
        let until = *self
            .doubted_since
            .entry(pod.pod_uid().to_owned())
            .or_insert_with(Instant::now)
            + SECOND_THOUGHTS;
        if Instant::now() < until {
            Decision::AskAgainAt(until)
        } else {
            Decision::Reject(rejection)
        }
    }

    /// Counts a pod that was admitted before, whatever has changed since.
    pub(crate) fn readmit(&mut self, pod: &Arc<Pod>) -> Arc<Pod> {
        let pod = resize::as_last_granted(pod);
        if !pod.has_finished() {
            self.hold(&pod);
        }
        pod
    }

    fn hold(&mut self, pod: &Arc<Pod>) {
        self.claims.insert(pod.pod_uid().to_owned(), Claim::of(pod));
        self.claims_changed();
    }

    pub(crate) fn release(&mut self, uid: &str) {
        self.claims.remove(uid);
        self.claims_changed();
    }

    pub(crate) fn forget_all_but(&mut self, is_wanted: impl Fn(&str) -> bool) {
        self.doubted_since.retain(|uid, _| is_wanted(uid));
    }

    /// Our own figures, and the extended resources that others have put in the Node.
    fn allocatable(&self, node: &Node) -> Amounts {
        let mut allocatable = demand::amounts(
            node.status
                .as_ref()
                .and_then(|status| status.allocatable.as_ref()),
        );
        allocatable.extend(self.machine.allocatable.clone());
        allocatable
    }

    fn claims_changed(&self) {
        let burstable = self
            .claims
            .values()
            .filter(|claim| claim.qos == Qos::Burstable);
        let total = burstable
            .filter_map(|claim| claim.requests.get("cpu").copied())
            .fold(0, i64::saturating_add);
        self.burstable_millicores
            .send_if_modified(|known| std::mem::replace(known, total) != total);
    }
}
