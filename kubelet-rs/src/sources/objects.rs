//! Watches on the single objects that pods name.
//!
//! A node may read only the objects that its own pods use, so each has a watch of its own, which those pods share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::api::Kind;
use component::{Connection, Tasks};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::Resource;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

/// Failures that pass sooner are not reported, such as the node authorizer's refusals of a pod that is new to it.
const GRACE: Duration = Duration::from_secs(1);
const FIRST_ANSWER: Duration = Duration::from_secs(15);

/// A kind of object that can be watched by name.
pub(crate) trait Object: Kind + Sync {
    fn is_immutable(&self) -> bool {
        false
    }
}

impl Object for ConfigMap {
    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Object for Secret {
    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Object for Node {}
impl Object for CSIDriver {}
impl Object for RuntimeClass {}

/// An object of which nothing is known, because the API server refuses or cannot be reached.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot read {object}: {cause}")]
pub(crate) struct Unreadable {
    object: String,
    cause: String,
}

#[derive(Clone)]
pub(crate) struct Objects {
    tasks: Tasks,
    connection: Connection,
    config_maps: Arc<Watches<ConfigMap>>,
    secrets: Arc<Watches<Secret>>,
    nodes: Arc<Watches<Node>>,
    csi_drivers: Arc<Watches<CSIDriver>>,
    runtime_classes: Arc<Watches<RuntimeClass>>,
}

impl Objects {
    pub(crate) fn new(tasks: Tasks, connection: Connection) -> Self {
        Self {
            tasks,
            connection,
            config_maps: Arc::default(),
            secrets: Arc::default(),
            nodes: Arc::default(),
            csi_drivers: Arc::default(),
            runtime_classes: Arc::default(),
        }
    }

    pub(crate) fn config_map(&self, namespace: &str, name: &str) -> Watched<ConfigMap> {
        self.watch(&self.config_maps, Some(namespace), name)
    }

    pub(crate) fn secret(&self, namespace: &str, name: &str) -> Watched<Secret> {
        self.watch(&self.secrets, Some(namespace), name)
    }

    pub(crate) fn node(&self, name: &str) -> Watched<Node> {
        self.watch(&self.nodes, None, name)
    }

    pub(crate) fn csi_driver(&self, name: &str) -> Watched<CSIDriver> {
        self.watch(&self.csi_drivers, None, name)
    }

    pub(crate) fn runtime_class(&self, name: &str) -> Watched<RuntimeClass> {
        self.watch(&self.runtime_classes, None, name)
    }

    fn watch<T: Object>(
        &self,
        watches: &Watches<T>,
        namespace: Option<&str>,
        name: &str,
    ) -> Watched<T> {
        let key = Key {
            namespace: namespace.map(str::to_owned),
            name: name.to_owned(),
        };
        let mut watches = watches.lock().unwrap_or_else(PoisonError::into_inner);
        // The watch on an immutable object has ended. The object may have been deleted and made anew since,
        // so a later pod must read it again.
        let running = watches
            .get(&key)
            .and_then(Weak::upgrade)
            .filter(|shared| !shared.task.is_finished());
        let shared = running.unwrap_or_else(|| {
            let (sender, state) = watch::channel(None);
            let task = AbortOnDropHandle::new(self.tasks.spawn_finite(
                "object-watch",
                follow(self.connection.clone(), key.clone(), sender),
            ));
            let shared = Arc::new(Shared {
                key: key.clone(),
                state,
                task,
            });
            watches.retain(|_, watch| watch.strong_count() > 0);
            watches.insert(key, Arc::downgrade(&shared));
            shared
        });
        Watched {
            state: shared.state.clone(),
            shared,
        }
    }
}

/// A share in the watch on one object. The watch ends with its last share.
#[derive(Clone)]
pub(crate) struct Watched<T> {
    state: watch::Receiver<State<T>>,
    shared: Arc<Shared<T>>,
}

impl<T: Object> Watched<T> {
    /// The object as last seen, or `None` if it does not exist. Waits for the first answer.
    pub(crate) async fn get(&mut self) -> Result<Option<Arc<T>>, Unreadable> {
        let answer = timeout(FIRST_ANSWER, self.state.wait_for(Option::is_some)).await;
        let answer = answer
            .ok()
            .and_then(Result::ok)
            .and_then(|state| state.clone());
        answer
            .unwrap_or_else(|| Err("the API server does not answer".to_owned()))
            .map_err(|cause| Unreadable {
                object: format!("{} {:?}", T::kind(&()), self.shared.key.name),
                cause,
            })
    }

    /// The object, if it has been seen and still exists.
    pub(super) fn known(&self) -> Option<Arc<T>> {
        self.state.borrow().clone()?.ok()?
    }

    /// Resolves when `get` has something new to give. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

type Watches<T> = Mutex<HashMap<Key, Weak<Shared<T>>>>;

/// Nothing before the first answer. An error never replaces what is known.
type State<T> = Option<Result<Option<Arc<T>>, String>>;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    namespace: Option<String>,
    name: String,
}

struct Shared<T> {
    key: Key,
    state: watch::Receiver<State<T>>,
    task: AbortOnDropHandle<()>,
}

/// Publishes each version of the object, until it is immutable.
async fn follow<T: Object>(connection: Connection, key: Key, state: watch::Sender<State<T>>) {
    if connection.is_standalone() {
        state.send_replace(Some(Err("this node has no API server".to_owned())));
        return;
    }
    let wanted_at = Instant::now();
    let mut versions =
        component::watch::named::<T>(connection, key.namespace.as_deref(), &key.name);
    while let Some(version) = versions.next().await {
        let mut object = match version {
            Ok(object) => object,
            Err(cause) => {
                if wanted_at.elapsed() > GRACE && !matches!(*state.borrow(), Some(Ok(_))) {
                    state.send_replace(Some(Err(cause)));
                }
                continue;
            }
        };
        if let Some(metadata) = object.as_mut().map(Resource::meta_mut) {
            // `kubectl apply` keeps a second copy of the data in an annotation.
            metadata.annotations = None;
            metadata.managed_fields = None;
        }
        let is_final = object.as_ref().is_some_and(T::is_immutable);
        state.send_replace(Some(Ok(object.map(Arc::new))));
        if is_final {
            return;
        }
    }
}
