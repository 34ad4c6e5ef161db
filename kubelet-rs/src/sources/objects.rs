//! Watches on the individual objects that pods refer to.
//!
//! A node may read only the objects that its own pods use, so each object has its own watch, shared by those pods.

use super::offline::{Key, OfflineStore};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::api::ApiObject;
use component::{ClientHandle, Tasks};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::Resource;
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

/// Errors are ignored for this long after a watch starts, because the node authorizer briefly refuses requests for the
/// objects of a pod that it has not seen yet.
const ERROR_GRACE_PERIOD: Duration = Duration::from_secs(1);
const INITIAL_SYNC_TIMEOUT: Duration = Duration::from_secs(15);

/// A kind of object that can be watched by name.
pub(crate) trait WatchableObject: ApiObject + Serialize + Sync {
    fn is_immutable(&self) -> bool {
        false
    }
}

impl WatchableObject for ConfigMap {
    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl WatchableObject for Secret {
    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl WatchableObject for Node {}
impl WatchableObject for CSIDriver {}
impl WatchableObject for RuntimeClass {}

/// An object could not be read, so it is not known whether it exists.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot read {kind} {name:?}: {cause}")]
pub(crate) struct ObjectReadError {
    kind: String,
    name: String,
    cause: ReadFailure,
}

#[derive(Debug, Clone, thiserror::Error)]
enum ReadFailure {
    #[error("this node has no API server")]
    Standalone,
    #[error("the API server does not answer")]
    Timeout,
    #[error(transparent)]
    Watch(component::watch::Error),
}

/// Starts and shares the watches, as upstream's watch-based Secret and ConfigMap managers do.
#[derive(Clone)]
pub(crate) struct ObjectCache {
    tasks: Tasks,
    connection: ClientHandle,
    offline: OfflineStore,
    config_maps: Arc<Watches<ConfigMap>>,
    secrets: Arc<Watches<Secret>>,
    nodes: Arc<Watches<Node>>,
    csi_drivers: Arc<Watches<CSIDriver>>,
    runtime_classes: Arc<Watches<RuntimeClass>>,
}

impl ObjectCache {
    pub(crate) fn new(tasks: Tasks, connection: ClientHandle, offline: OfflineStore) -> Self {
        Self {
            tasks,
            connection,
            offline,
            config_maps: Arc::default(),
            secrets: Arc::default(),
            nodes: Arc::default(),
            csi_drivers: Arc::default(),
            runtime_classes: Arc::default(),
        }
    }

    pub(crate) fn config_map(&self, namespace: &str, name: &str) -> WatchedObject<ConfigMap> {
        self.watch(&self.config_maps, Some(namespace), name)
    }

    pub(crate) fn secret(&self, namespace: &str, name: &str) -> WatchedObject<Secret> {
        self.watch(&self.secrets, Some(namespace), name)
    }

    pub(crate) fn node(&self, name: &str) -> WatchedObject<Node> {
        self.watch(&self.nodes, None, name)
    }

    pub(crate) fn csi_driver(&self, name: &str) -> WatchedObject<CSIDriver> {
        self.watch(&self.csi_drivers, None, name)
    }

    pub(crate) fn runtime_class(&self, name: &str) -> WatchedObject<RuntimeClass> {
        self.watch(&self.runtime_classes, None, name)
    }

    fn watch<T: WatchableObject>(
        &self,
        watches: &Watches<T>,
        namespace: Option<&str>,
        name: &str,
    ) -> WatchedObject<T> {
        let key = ObjectKey {
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
        };
        let mut watches = watches.lock().unwrap_or_else(PoisonError::into_inner);
        // The watch on an immutable object ends after the first read. The object may have been recreated since, so a
        // later pod starts a new watch.
        let running = watches
            .get(&key)
            .and_then(Weak::upgrade)
            .filter(|shared| !shared.task.is_finished());
        // The store may have dropped the object while the watch ran only for a pod that was ending.
        if let Some(Some(Ok(object))) = running.as_ref().map(|one| one.state.borrow()).as_deref() {
            self.offline.remember(key.in_store::<T>(), object);
        }
        let shared = running.unwrap_or_else(|| {
            let stored = self.offline.recall(&key.in_store::<T>());
            let (sender, state) = watch::channel(stored.map(Ok));
            // The watch outlives the pod that started it, so it does not belong to that pod's span.
            let span =
                tracing::info_span!(parent: None, "object", kind = %T::kind(&()), namespace, name);
            let watch = run_watch(
                self.connection.clone(),
                self.offline.clone(),
                key.clone(),
                sender,
            )
            .instrument(span);
            let task = AbortOnDropHandle::new(self.tasks.spawn_finite("object-watch", watch));
            let shared = Arc::new(SharedWatch {
                key: key.clone(),
                state,
                task,
            });
            watches.retain(|_, watch| watch.strong_count() > 0);
            watches.insert(key, Arc::downgrade(&shared));
            shared
        });
        WatchedObject {
            state: shared.state.clone(),
            shared,
        }
    }
}

/// A handle to the watch on one object. The watch stops when the last handle is dropped.
#[derive(Clone)]
pub(crate) struct WatchedObject<T> {
    state: watch::Receiver<WatchState<T>>,
    shared: Arc<SharedWatch<T>>,
}

impl<T: WatchableObject> WatchedObject<T> {
    /// The object as last seen, or `None` if it does not exist. Waits for the initial sync.
    pub(crate) async fn get(&mut self) -> Result<Option<Arc<T>>, ObjectReadError> {
        let synced = timeout(INITIAL_SYNC_TIMEOUT, self.state.wait_for(Option::is_some)).await;
        let synced = synced
            .ok()
            .and_then(Result::ok)
            .and_then(|state| state.clone());
        synced
            .unwrap_or(Err(ReadFailure::Timeout))
            .map_err(|cause| ObjectReadError {
                kind: T::kind(&()).into_owned(),
                name: self.shared.key.name.clone(),
                cause,
            })
    }

    /// The object, if it has been seen and still exists.
    pub(super) fn cached(&self) -> Option<Arc<T>> {
        self.state.borrow().clone()?.ok()?
    }

    /// Resolves when `get` would return something new. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

type Watches<T> = Mutex<HashMap<ObjectKey, Weak<SharedWatch<T>>>>;

/// `None` until the initial sync. An error never replaces a successful read.
type WatchState<T> = Option<Result<Option<Arc<T>>, ReadFailure>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct ObjectKey {
    namespace: Option<String>,
    name: String,
}

impl ObjectKey {
    fn in_store<T: WatchableObject>(&self) -> Key {
        Key::of::<T>(self.namespace.as_deref(), &self.name)
    }
}

struct SharedWatch<T> {
    key: ObjectKey,
    state: watch::Receiver<WatchState<T>>,
    task: AbortOnDropHandle<()>,
}

/// Publishes each version of the object, until it is immutable.
async fn run_watch<T: WatchableObject>(
    connection: ClientHandle,
    offline: OfflineStore,
    key: ObjectKey,
    state: watch::Sender<WatchState<T>>,
) {
    if connection.is_standalone() {
        state.send_replace(Some(Err(ReadFailure::Standalone)));
        return;
    }
    let started_at = Instant::now();
    let mut versions =
        component::watch::named::<T>(connection, key.namespace.as_deref(), &key.name);
    while let Some(version) = versions.next().await {
        let mut object = match version {
            Ok(object) => object,
            Err(cause) => {
                if started_at.elapsed() > ERROR_GRACE_PERIOD
                    && !matches!(*state.borrow(), Some(Ok(_)))
                {
                    state.send_replace(Some(Err(ReadFailure::Watch(cause))));
                }
                continue;
            }
        };
        if let Some(metadata) = object.as_mut().map(Resource::meta_mut) {
            // `kubectl apply` keeps a second copy of the data in an annotation.
            metadata.annotations = None;
            metadata.managed_fields = None;
        }
        let is_immutable = object.as_ref().is_some_and(T::is_immutable);
        offline.remember(key.in_store::<T>(), &object);
        state.send_replace(Some(Ok(object.map(Arc::new))));
        if is_immutable {
            return;
        }
    }
}
