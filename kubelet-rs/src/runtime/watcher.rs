//! Says which pods to read again: at once from the runtime's events, and from a slow listing for what they missed.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use component::{Backoff, Tasks};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::{Outage, Runtime, cri, event_stream, labels};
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

pub(crate) struct Watch {
    pub(crate) news: mpsc::Receiver<News>,
    /// The first listing, once there is one.
    pub(crate) first_inventory: watch::Receiver<Option<Arc<Inventory>>>,
    /// Why the pods cannot be listed, once that has lasted.
    pub(crate) problem: watch::Receiver<Option<String>>,
}

/// Returns once the runtime's pods have been listed, or it is clear that they cannot be.
pub(crate) async fn watch(tasks: &Tasks, runtime: Runtime) -> Watch {
    let (news, news_receiver) = mpsc::channel(256);
    let watcher = Watcher {
        runtime: runtime.clone(),
        news: news.clone(),
        problem: watch::Sender::default(),
        hasher: RandomState::new(),
    };
    let (first_inventory, is_streaming) = (watch::Sender::default(), watch::Sender::new(true));
    let mut watch = Watch {
        news: news_receiver,
        first_inventory: first_inventory.subscribe(),
        problem: watcher.problem.subscribe(),
    };
    tasks.spawn(
        "runtime-listing",
        watcher.run(first_inventory, is_streaming.subscribe()),
    );
    tasks.spawn(
        "runtime-events",
        event_stream::follow(runtime, news, is_streaming),
    );
    tokio::select! {
        _ = watch.first_inventory.wait_for(Option::is_some) => {}
        _ = watch.problem.wait_for(Option::is_some) => {}
    }
    watch
}

struct Watcher {
    runtime: Runtime,
    news: mpsc::Sender<News>,
    problem: watch::Sender<Option<String>>,
    hasher: RandomState,
}

impl Watcher {
    async fn run(
        self,
        first_inventory: watch::Sender<Option<Arc<Inventory>>>,
        mut is_streaming: watch::Receiver<bool>,
    ) {
        let mut known = self.list().await;
        first_inventory.send_replace(Some(Arc::new(known.clone())));
        drop(first_inventory);
        loop {
            let _interval = LISTING_INTERVAL.start_timer();
            let period = if *is_streaming.borrow() {
                LISTING_PERIOD
            } else {
                LISTING_PERIOD_WITHOUT_EVENTS
            };
            // Events may have been missed whenever the stream has begun or ended.
            tokio::select! {
                () = tokio::time::sleep(period) => {}
                Ok(()) = is_streaming.changed() => {}
            }
            let listed = self.list().await;
            let fingerprint = |inventory: &Inventory, uid| {
                inventory.get(uid).map(|resident| resident.fingerprint)
            };
            let uids = listed
                .keys()
                .chain(known.keys().filter(|uid| !listed.contains_key(*uid)));
            let changed =
                uids.filter(|uid| fingerprint(&listed, *uid) != fingerprint(&known, *uid));
            let changed: Vec<_> = changed.cloned().map(News::Changed).collect();
            for news in changed.into_iter().chain([News::Listed(listed.clone())]) {
                self.news.send(news).await.ok();
            }
            known = listed;
        }
    }

    async fn list(&self) -> Inventory {
        let (mut backoff, mut outage) = (RETRIES, Outage::default());
        let _timer = LISTING.start_timer();
        loop {
            let called_at = Instant::now();
            match self.runtime.list(HashMap::new()).await {
                Ok((sandboxes, containers)) => {
                    self.problem
                        .send_if_modified(|known| known.take().is_some());
                    return self.inventory(&sandboxes, &containers);
                }
                Err(error) if outage.has_lasted(called_at) => self.report(&error),
                Err(error) => tracing::debug!(%error, "cannot list the runtime's pods"),
            }
            backoff.wait().await;
        }
    }

    /// Only the first cause, so that errors which differ each time do not each cost a Node status.
    fn report(&self, error: &super::Error) {
        if self.problem.borrow().is_none() {
            tracing::error!(%error, "cannot list the runtime's pods");
            // Alerts and runbooks know this fault by upstream's first words.
            let problem = format!("PLEG is not healthy: cannot list the runtime's pods: {error}");
            self.problem.send_replace(Some(problem));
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
