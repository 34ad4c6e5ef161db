//! Lists all sandboxes and containers periodically, and reports the pods that differ from the previous list.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::Backoff;
use component::metrics::{counter, register};
use jiff::Timestamp;
use prometheus::Gauge;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::event::{PlegEvent, RuntimePods};
use crate::ids::PodUid;
use crate::metrics::{PLEG_RELIST_DURATION, PLEG_RELIST_INTERVAL};
use crate::runtime::client::Runtime;
use crate::runtime::error::Error;
use crate::runtime::outage::OutageDetector;
use crate::runtime::{cri, labels};
use crate::spec::{API_SOURCE, CONFIG_SOURCE_ANNOTATION, HTTP_SOURCE};

/// While the event stream works.
const EVENTED_RELIST_PERIOD: Duration = Duration::from_secs(10);
/// While there is no event stream.
const GENERIC_RELIST_PERIOD: Duration = Duration::from_secs(1);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

static LAST_SEEN: LazyLock<Gauge> = LazyLock::new(|| {
    // Monitoring agents read this beside it. A relist waits for room in the queue, so it stays 0.
    counter(
        "kubelet_pleg_discard_events",
        "Events of the runtime that were dropped.",
    );
    let help = "When the runtime was last listed.";
    register(Gauge::new("kubelet_pleg_last_seen_seconds", help))
});

pub(super) struct Relister {
    runtime: Runtime,
    events: mpsc::Sender<PlegEvent>,
    health_error: watch::Sender<Option<String>>,
    hasher: RandomState,
}

impl Relister {
    pub(super) fn new(
        runtime: Runtime,
        events: mpsc::Sender<PlegEvent>,
        health_error: watch::Sender<Option<String>>,
    ) -> Self {
        Self {
            runtime,
            events,
            health_error,
            hasher: RandomState::new(),
        }
    }

    pub(super) async fn run(
        self,
        first_relist: watch::Sender<Option<Arc<RuntimePods>>>,
        mut is_streaming: watch::Receiver<bool>,
    ) {
        let mut previous = self.relist().await;
        first_relist.send_replace(Some(Arc::new(previous.clone())));
        // Lets the first list be freed once its receivers are gone.
        drop(first_relist);
        loop {
            let _interval_timer = PLEG_RELIST_INTERVAL.start_timer();
            let period = if *is_streaming.borrow() {
                EVENTED_RELIST_PERIOD
            } else {
                GENERIC_RELIST_PERIOD
            };
            // Relist at once when the stream starts or stops, since events may have been missed.
            tokio::select! {
                () = tokio::time::sleep(period) => {}
                Ok(()) = is_streaming.changed() => {}
            }
            let current = self.relist().await;
            for uid in changed_pods(&previous, &current) {
                self.events.send(PlegEvent::PodChanged(uid)).await.ok();
            }
            self.events
                .send(PlegEvent::Relisted(current.clone()))
                .await
                .ok();
            previous = current;
        }
    }

    /// Retries until the runtime responds.
    async fn relist(&self) -> RuntimePods {
        let mut backoff = RETRY_BACKOFF;
        let mut outage = OutageDetector::default();
        let _timer = PLEG_RELIST_DURATION.start_timer();
        loop {
            let called_at = Instant::now();
            match self
                .runtime
                .list_sandboxes_and_containers(HashMap::new())
                .await
            {
                Ok((sandboxes, containers)) => {
                    self.health_error
                        .send_if_modified(|error| error.take().is_some());
                    LAST_SEEN.set(Timestamp::now().as_second() as f64);
                    return self.group_by_pod(&sandboxes, &containers);
                }
                Err(error) if outage.record_failure(called_at) => self.report_unhealthy(&error),
                Err(error) => tracing::debug!(%error, "cannot list the runtime's pods"),
            }
            backoff.wait().await;
        }
    }

    /// Reports only the first error of an outage, because each new message would cause a Node status update.
    fn report_unhealthy(&self, error: &Error) {
        if self.health_error.borrow().is_none() {
            tracing::error!(%error, "cannot list the runtime's pods");
            // Alerts and runbooks match the start of upstream's message.
            let message = format!("PLEG is not healthy: cannot list the runtime's pods: {error}");
            self.health_error.send_replace(Some(message));
        }
    }

    fn group_by_pod(
        &self,
        sandboxes: &[cri::PodSandbox],
        containers: &[cri::Container],
    ) -> RuntimePods {
        let mut pods = RuntimePods::new();
        for sandbox in sandboxes {
            // A sandbox without this label was not created by a kubelet, and must be left alone.
            let Some(uid) = sandbox.labels.get(labels::POD_UID) else {
                continue;
            };
            let label = |key| sandbox.labels.get(key).cloned().unwrap_or_default();
            let pod = pods.entry(uid.as_str().into()).or_default();
            pod.namespace = label(labels::POD_NAMESPACE);
            pod.name = label(labels::POD_NAME);
            let source = sandbox.annotations.get(CONFIG_SOURCE_ANNOTATION);
            pod.is_static = source.is_some_and(|source| source != API_SOURCE);
            pod.is_from_url = source.is_some_and(|source| source == HTTP_SOURCE);
            pod.has_ready_sandbox |= sandbox.state() == cri::PodSandboxState::SandboxReady;
            pod.created_at = pod.created_at.max(sandbox.created_at);
            pod.state_hash ^= self.hasher.hash_one((&sandbox.id, sandbox.state));
        }
        for container in containers {
            let uid = container.labels.get(labels::POD_UID);
            if let Some(pod) = uid.and_then(|uid| pods.get_mut(uid.as_str())) {
                pod.state_hash ^= self.hasher.hash_one((&container.id, container.state));
            }
        }
        pods
    }
}

/// The UIDs of the pods that were added, changed or removed.
fn changed_pods(previous: &RuntimePods, current: &RuntimePods) -> Vec<PodUid> {
    let state_hash = |pods: &RuntimePods, uid: &PodUid| pods.get(uid).map(|pod| pod.state_hash);
    let removed = previous.keys().filter(|uid| !current.contains_key(*uid));
    current
        .keys()
        .chain(removed)
        .filter(|uid| state_hash(current, uid) != state_hash(previous, uid))
        .cloned()
        .collect()
}
