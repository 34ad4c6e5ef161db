//! Watches on the single objects that pods name.
//!
//! A node may read only the objects that its own pods use, so each has a watch of its own, which those pods share.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::{Backoff, Connection};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

/// The node authorizer learns of a binding a moment after we do, and refuses until then.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(10));
/// A watch that lasted this long was healthy.
const STEADY: Duration = Duration::from_secs(30);
/// Failures that pass sooner than this are not reported.
const GRACE: Duration = Duration::from_secs(1);
const FIRST_ANSWER: Duration = Duration::from_secs(15);

/// A kind of object that can be watched by name.
pub(crate) trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
    fn api(client: Client, namespace: &str) -> Api<Self>;

    fn is_immutable(&self) -> bool {
        false
    }
}

impl Object for ConfigMap {
    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Object for Secret {
    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn is_immutable(&self) -> bool {
        self.immutable == Some(true)
    }
}

impl Object for Node {
    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }
}

impl Object for CSIDriver {
    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }
}

/// An object of which nothing is known, because the API server refuses or cannot be reached.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot read {object}: {cause}")]
pub(crate) struct Unreadable {
    object: String,
    cause: String,
}

#[derive(Clone)]
pub(crate) struct Objects {
    connection: Connection,
    config_maps: Arc<Watches<ConfigMap>>,
    secrets: Arc<Watches<Secret>>,
    nodes: Arc<Watches<Node>>,
    csi_drivers: Arc<Watches<CSIDriver>>,
}

impl Objects {
    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            connection,
            config_maps: Arc::default(),
            secrets: Arc::default(),
            nodes: Arc::default(),
            csi_drivers: Arc::default(),
        }
    }

    pub(crate) fn config_map(&self, namespace: &str, name: &str) -> Watched<ConfigMap> {
        self.watch(&self.config_maps, namespace, name)
    }

    pub(crate) fn secret(&self, namespace: &str, name: &str) -> Watched<Secret> {
        self.watch(&self.secrets, namespace, name)
    }

    pub(crate) fn node(&self, name: &str) -> Watched<Node> {
        self.watch(&self.nodes, "", name)
    }

    pub(crate) fn csi_driver(&self, name: &str) -> Watched<CSIDriver> {
        self.watch(&self.csi_drivers, "", name)
    }

    fn watch<T: Object>(&self, watches: &Watches<T>, namespace: &str, name: &str) -> Watched<T> {
        let key = Key {
            namespace: namespace.to_owned(),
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
            let task = AbortOnDropHandle::new(tokio::spawn(follow(
                self.connection.clone(),
                key.clone(),
                sender,
            )));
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
    namespace: String,
    name: String,
}

struct Shared<T> {
    key: Key,
    state: watch::Receiver<State<T>>,
    task: AbortOnDropHandle<()>,
}

async fn follow<T: Object>(connection: Connection, key: Key, state: watch::Sender<State<T>>) {
    let (mut retries, wanted) = (RETRIES, Instant::now());
    loop {
        let api = T::api(connection.client().await, &key.namespace);
        let started = Instant::now();
        let Err(error) = relay(api, &key.name, &state).await else {
            return;
        };
        if started.elapsed() > STEADY {
            retries.reset();
        }
        tracing::debug!(kind = %T::kind(&()), key.namespace, key.name, %error, "watch failed");
        if wanted.elapsed() > GRACE && !matches!(*state.borrow(), Some(Ok(_))) {
            state.send_replace(Some(Err(error.to_string())));
        }
        retries.wait().await;
    }
}

/// Publishes each version of the object, until it is immutable.
async fn relay<T: Object>(
    api: Api<T>,
    name: &str,
    state: &watch::Sender<State<T>>,
) -> Result<(), watcher::Error> {
    let mut events = watcher(
        api,
        watcher::Config::default().fields(&format!("metadata.name={name}")),
    )
    .boxed();
    let mut listed = None;
    while let Some(event) = events.next().await {
        let mut object = match event? {
            Event::Init => continue,
            Event::InitApply(object) => {
                listed = Some(object);
                continue;
            }
            Event::InitDone => listed.take(),
            Event::Apply(object) => Some(object),
            Event::Delete(_) => None,
        };
        if let Some(metadata) = object.as_mut().map(Resource::meta_mut) {
            // `kubectl apply` keeps a second copy of the data in an annotation.
            metadata.annotations = None;
            metadata.managed_fields = None;
        }
        let is_final = object.as_ref().is_some_and(T::is_immutable);
        state.send_replace(Some(Ok(object.map(Arc::new))));
        if is_final {
            break;
        }
    }
    Ok(())
}
