//! The node's one watch on all ClusterTrustBundles. It runs only while a pod has a volume that needs it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::watch::{Event, Selector};
use component::{Backoff, ClientHandle};
use futures::StreamExt;
use k8s_openapi::api::certificates::v1::ClusterTrustBundleSpec;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::certificates_api::{Kind, Object, served_version};
use super::context::Context;
use super::error::{Error, failed_precondition};

const INITIAL_SYNC_TIMEOUT: Duration = Duration::from_secs(15);
const DISCOVERY_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

impl Kind for ClusterTrustBundleSpec {
    const KIND: &str = "ClusterTrustBundle";
    const PLURAL: &str = "clustertrustbundles";
}

pub(super) struct Bundle {
    pub(super) labels: BTreeMap<String, String>,
    pub(super) signer_name: Option<String>,
    pub(super) pem: String,
}

/// By name.
pub(super) type Bundles = BTreeMap<String, Bundle>;

/// `None` until the first list or error. An error never replaces a successful list.
type State = Option<Result<Bundles, String>>;

/// Starts and shares the watch.
#[derive(Clone, Default)]
pub(super) struct TrustBundleCache(Arc<Mutex<Weak<SharedWatch>>>);

struct SharedWatch {
    state: watch::Receiver<State>,
    _task: AbortOnDropHandle<()>,
}

/// The watch stops when the last of these is dropped.
pub(super) struct WatchedBundles {
    state: watch::Receiver<State>,
    _shared: Arc<SharedWatch>,
}

impl TrustBundleCache {
    pub(super) fn watch(&self, context: &Context) -> WatchedBundles {
        let mut running = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = running.upgrade().unwrap_or_else(|| {
            let (sender, state) = watch::channel(None);
            // The watch outlives the pod that started it, so it does not belong to that pod's span.
            let span =
                tracing::info_span!(parent: None, "object", kind = ClusterTrustBundleSpec::KIND);
            let watch = run(context.connection.clone(), sender).instrument(span);
            let task = context.tasks.spawn_finite("trust-bundle-watch", watch);
            Arc::new(SharedWatch {
                state,
                _task: AbortOnDropHandle::new(task),
            })
        });
        *running = Arc::downgrade(&shared);
        WatchedBundles {
            state: shared.state.clone(),
            _shared: shared,
        }
    }
}

impl WatchedBundles {
    /// Waits for the first list, and passes the bundles as last seen to `read`.
    pub(super) async fn read<T>(
        &mut self,
        read: impl FnOnce(&Bundles) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let synced = timeout(INITIAL_SYNC_TIMEOUT, self.state.wait_for(Option::is_some)).await;
        let state = synced.ok().and_then(Result::ok);
        match state.as_deref() {
            Some(Some(Ok(bundles))) => read(bundles),
            Some(Some(Err(cause))) => failed_precondition!("{cause}"),
            _ => failed_precondition!(
                "cannot list ClusterTrustBundles: the API server does not answer"
            ),
        }
    }

    /// Cancel-safe.
    pub(super) async fn changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

async fn run(connection: ClientHandle, state: watch::Sender<State>) {
    if connection.is_standalone() {
        return report(
            &state,
            "cannot list ClusterTrustBundles: this node has no API server".to_owned(),
        );
    }
    let mut backoff = DISCOVERY_BACKOFF;
    loop {
        match served_version::<ClusterTrustBundleSpec>(connection.client().await).await {
            Ok(Some(version)) => follow(&connection, version, &state).await,
            Ok(None) => report(
                &state,
                "the API server has no ClusterTrustBundles in any version".to_owned(),
            ),
            Err(cause) => {
                let action = "find the API of ClusterTrustBundles".to_owned();
                report(&state, Error::api(action, cause).to_string());
            }
        }
        backoff.wait().await;
    }
}

/// Returns when the watch has failed and the API server now has another version, as after an upgrade.
async fn follow(connection: &ClientHandle, version: &'static str, state: &watch::Sender<State>) {
    let selector = Selector::default().in_version(version);
    let mut events = component::watch::all_with_errors(connection.clone(), selector);
    let mut listed = Bundles::new();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => insert(&mut listed, object),
            Ok(Event::InitDone) => {
                state.send_replace(Some(Ok(std::mem::take(&mut listed))));
            }
            Ok(Event::Apply(object)) => modify(state, |bundles| insert(bundles, object)),
            // A bundle whose contents are unknown may no longer hold what it did, so none of it is trusted.
            Ok(Event::Delete(metadata) | Event::Undecodable(metadata)) => {
                modify(state, |bundles| {
                    bundles.remove(&metadata.name.unwrap_or_default());
                })
            }
            Err(cause) => {
                report(state, format!("cannot list ClusterTrustBundles: {cause}"));
                let served =
                    served_version::<ClusterTrustBundleSpec>(connection.client().await).await;
                if served.is_ok_and(|served| served != Some(version)) {
                    return;
                }
            }
        }
    }
}

fn insert(bundles: &mut Bundles, object: Object<ClusterTrustBundleSpec>) {
    let ClusterTrustBundleSpec {
        signer_name,
        trust_bundle,
    } = object.spec;
    let bundle = Bundle {
        labels: object.metadata.labels.unwrap_or_default(),
        signer_name,
        pem: trust_bundle,
    };
    bundles.insert(object.metadata.name.unwrap_or_default(), bundle);
}

fn modify(state: &watch::Sender<State>, change: impl FnOnce(&mut Bundles)) {
    state.send_modify(|state| {
        if let Some(Ok(bundles)) = state {
            change(bundles);
        }
    });
}

fn report(state: &watch::Sender<State>, cause: String) {
    if !matches!(*state.borrow(), Some(Ok(_))) {
        state.send_replace(Some(Err(cause)));
    }
}
