//! `--offline-autonomy`: keeps what the node's pods need of the API on disk, to start them without the API server.
//!
//! Whatever reads an object for a pod has the store remember it. While the pods are known only from disk, the same
//! code asks the store first.

mod disk;
mod key;
mod needs;
mod pod_addresses;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

pub(crate) use self::disk::{directory, keep_on_disk};
pub(crate) use self::key::Key;
pub(crate) use self::pod_addresses::publish_pod_addresses;

/// Each value is JSON.
type Entries = BTreeMap<Key, Arc<str>>;

/// The default is the store of a node without the setting, which remembers nothing.
#[derive(Clone, Default)]
pub(crate) struct OfflineStore(Option<Arc<Shared>>);

struct Shared {
    entries: watch::Sender<Entries>,
    is_offline: AtomicBool,
}

impl OfflineStore {
    fn with(entries: Entries) -> Self {
        Self(Some(Arc::new(Shared {
            entries: watch::Sender::new(entries),
            is_offline: AtomicBool::new(false),
        })))
    }

    /// Whether the API server's pods are known only from disk.
    pub(crate) fn is_offline(&self) -> bool {
        (self.0.as_ref()).is_some_and(|shared| shared.is_offline.load(Ordering::Relaxed))
    }

    /// The value stays for as long as a pod needs it.
    pub(crate) fn remember(&self, key: Key, value: &impl Serialize) {
        let Some(shared) = &self.0 else { return };
        match serde_json::to_string(value) {
            Ok(text) => drop(shared.entries.send_if_modified(|entries| {
                let is_new = entries.get(&key).is_none_or(|known| **known != text);
                if is_new {
                    entries.insert(key, text.into());
                }
                is_new
            })),
            Err(error) => {
                tracing::warn!(?key, %error, "cannot keep an object for an offline start")
            }
        }
    }

    /// `None` unless the node is offline, since the API server knows better.
    pub(crate) fn recall<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        let shared = self.0.as_ref().filter(|_| self.is_offline())?;
        decode(shared.entries.borrow().get(key)?)
    }

    /// Returns the pods on disk, and has [`Self::recall`] answer until [`Self::go_online`].
    pub(super) fn go_offline(&self) -> Vec<Pod> {
        let Some(shared) = &self.0 else {
            return Vec::new();
        };
        shared.is_offline.store(true, Ordering::Relaxed);
        let entries = shared.entries.borrow();
        let pods = entries
            .iter()
            .filter(|(key, _)| matches!(key, Key::Pod { .. }));
        pods.filter_map(|(_, text)| decode(text)).collect()
    }

    pub(super) fn go_online(&self) {
        if let Some(shared) = &self.0 {
            shared.is_offline.store(false, Ordering::Relaxed);
        }
    }
}

/// The error is left out of the log, since it may quote a Secret.
fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    let value = serde_json::from_str(text).ok();
    if value.is_none() {
        let kind = std::any::type_name::<T>();
        tracing::warn!(
            kind,
            "leaving out an object of the offline store that cannot be decoded"
        );
    }
    value
}
