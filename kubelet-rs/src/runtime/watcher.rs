//! Says which pods to read again: at once from the runtime's events, and from a slow listing for what they missed.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use component::Backoff;
use futures::TryStreamExt;
use tokio::sync::mpsc;
use tonic::Code;

use super::{Error, Runtime, cri, labels};
use crate::metrics::{LISTING, LISTING_INTERVAL};
use crate::spec::CONFIG_SOURCE;

const LISTING_PERIOD: Duration = Duration::from_secs(10);
const LISTING_PERIOD_WITHOUT_EVENTS: Duration = Duration::from_secs(1);
const RETRIES: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

pub(crate) enum News {
    /// The UID of a pod whose sandboxes or containers have changed.
    Changed(String),
    Listed(Inventory),
}

/// The pods that the runtime holds, by UID.
pub(crate) type Inventory = HashMap<String, Resident>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Resident {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Whether a static manifest made it, rather than the API.
    pub(crate) is_static: bool,
    pub(crate) has_ready_sandbox: bool,
    pub(crate) created_at: i64,
    /// Changes with the state of any of its sandboxes or containers.
    fingerprint: u64,
}

/// Takes the first inventory, waiting for the runtime if need be, and then keeps watching.
pub(crate) async fn watch(runtime: Runtime) -> (Inventory, mpsc::Receiver<News>) {
    let (news, receiver) = mpsc::channel(256);
    let mut watcher = Watcher {
        runtime,
        news,
        hasher: RandomState::new(),
        known: Inventory::new(),
    };
    watcher.known = watcher.list().await;
    let inventory = watcher.known.clone();
    tokio::spawn(watcher.run());
    (inventory, receiver)
}

struct Watcher {
    runtime: Runtime,
    news: mpsc::Sender<News>,
    hasher: RandomState,
    known: Inventory,
}

impl Watcher {
    async fn run(mut self) {
        loop {
            let events = forward_events(self.runtime.clone(), self.news.clone());
            let error = tokio::select! {
                error = events => error,
                never = self.list_every(LISTING_PERIOD) => never,
            };
            tracing::debug!(%error, "no events from the runtime");
            if error.code == Code::Unimplemented {
                // Ask again now and then, since the runtime may be upgraded under us.
                let listing = self.list_every(LISTING_PERIOD_WITHOUT_EVENTS);
                tokio::time::timeout(Duration::from_secs(60), listing)
                    .await
                    .ok();
            } else {
                self.runtime.disconnections.notify_one();
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }

    async fn list_every(&mut self, period: Duration) -> Error {
        loop {
            let _interval = LISTING_INTERVAL.start_timer();
            let listed = self.list().await;
            let fingerprint = |inventory: &Inventory, uid| {
                inventory.get(uid).map(|resident| resident.fingerprint)
            };
            let uids = listed
                .keys()
                .chain(self.known.keys().filter(|uid| !listed.contains_key(*uid)));
            let changed =
                uids.filter(|uid| fingerprint(&listed, *uid) != fingerprint(&self.known, *uid));
            let changed: Vec<_> = changed.cloned().map(News::Changed).collect();
            for news in changed.into_iter().chain([News::Listed(listed.clone())]) {
                self.news.send(news).await.ok();
            }
            self.known = listed;
            tokio::time::sleep(period).await;
        }
    }

    async fn list(&self) -> Inventory {
        let (mut backoff, _timer) = (RETRIES, LISTING.start_timer());
        loop {
            match self.runtime.list(HashMap::new()).await {
                Ok((sandboxes, containers)) => return self.inventory(&sandboxes, &containers),
                // The node's Ready condition reports it.
                Err(error) => tracing::debug!(%error, "cannot list the runtime's pods"),
            }
            backoff.wait().await;
        }
    }

    fn inventory(&self, sandboxes: &[cri::PodSandbox], containers: &[cri::Container]) -> Inventory {
        let mut inventory = Inventory::new();
        // What has no such label was not made by a kubelet, and is not ours to touch.
        for (uid, sandbox) in sandboxes
            .iter()
            .filter_map(|sandbox| Some((sandbox.labels.get(labels::POD_UID)?, sandbox)))
        {
            let label = |key| sandbox.labels.get(key).cloned().unwrap_or_default();
            let resident = inventory.entry(uid.clone()).or_default();
            (resident.namespace, resident.name) =
                (label(labels::POD_NAMESPACE), label(labels::POD_NAME));
            resident.is_static = sandbox
                .annotations
                .get(CONFIG_SOURCE)
                .is_some_and(|source| source != "api");
            resident.has_ready_sandbox |= sandbox.state() == cri::PodSandboxState::SandboxReady;
            resident.created_at = resident.created_at.max(sandbox.created_at);
            resident.fingerprint ^= self.hasher.hash_one((&sandbox.id, sandbox.state));
        }
        for container in containers {
            if let Some(resident) = container
                .labels
                .get(labels::POD_UID)
                .and_then(|uid| inventory.get_mut(uid))
            {
                resident.fingerprint ^= self.hasher.hash_one((&container.id, container.state));
            }
        }
        inventory
    }
}

async fn forward_events(runtime: Runtime, news: mpsc::Sender<News>) -> Error {
    let forward = async {
        let mut events = runtime.container_events().await?;
        while let Some(event) = events.try_next().await? {
            // Whoever creates a container goes on to start it, which is the news.
            let is_news =
                event.container_event_type() != cri::ContainerEventType::ContainerCreatedEvent;
            if let Some(pod) = event
                .pod_sandbox_status
                .and_then(|sandbox| sandbox.metadata)
                .filter(|_| is_news)
            {
                news.send(News::Changed(pod.uid)).await.ok();
            }
        }
        Ok(())
    };
    forward
        .await
        .err()
        .unwrap_or_else(|| tonic::Status::unavailable("the event stream ended"))
        .into()
}
