//! Caches the usage of containers' writable layers. CRI reports it only through `ListContainerStats`, which is slow.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use component::Tasks;
use tokio::time::Instant;

use crate::ids::ContainerId;
use crate::pod_store::PodStore;
use crate::runtime::{Runtime, cri};

/// containerd does not measure layers more often than this.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
const LIST_STATS_TIMEOUT: Duration = Duration::from_secs(30);

/// Keyed by container ID.
pub(super) type WritableLayers = Arc<HashMap<ContainerId, cri::FilesystemUsage>>;

#[derive(Clone)]
pub(super) struct WritableLayerCache {
    tasks: Tasks,
    runtime: Runtime,
    pods: PodStore,
    cached: Arc<Mutex<CachedLayers>>,
}

#[derive(Clone)]
struct CachedLayers {
    /// When the last refresh succeeded, or a background refresh began.
    refreshed_at: Instant,
    layers: WritableLayers,
}

impl WritableLayerCache {
    pub(super) fn new(tasks: Tasks, runtime: Runtime, pods: PodStore) -> Self {
        let cached = CachedLayers {
            refreshed_at: Instant::now(),
            layers: WritableLayers::default(),
        };
        Self {
            tasks,
            runtime,
            pods,
            cached: Arc::new(Mutex::new(cached)),
        }
    }

    /// Waits for a refresh if the cache is older than `max_age` or lacks a running container.
    /// Otherwise it returns the cached usage, and refreshes it in the background when that is due.
    pub(super) async fn get(&self, max_age: Duration) -> WritableLayers {
        let CachedLayers {
            refreshed_at,
            layers,
        } = self.lock().clone();
        if refreshed_at.elapsed() >= max_age || self.lacks_running_container(&layers) {
            self.refresh().await;
            return self.lock().layers.clone();
        }
        if refreshed_at.elapsed() >= REFRESH_INTERVAL {
            self.lock().refreshed_at = Instant::now();
            let cache = self.clone();
            self.tasks
                .spawn_finite("layer-stats", async move { cache.refresh().await });
        }
        layers
    }

    fn lacks_running_container(&self, layers: &WritableLayers) -> bool {
        let running = self.pods.running_containers();
        running
            .iter()
            .any(|(_, container)| !layers.contains_key(&container.id))
    }

    /// Keeps the previous usage if the runtime fails.
    async fn refresh(&self) {
        let request = cri::ListContainerStatsRequest::default();
        let reply = match self
            .runtime
            .call_with_timeout(LIST_STATS_TIMEOUT, request)
            .await
        {
            Ok(reply) => reply,
            Err(error) => {
                tracing::warn!(%error, "cannot measure containers' files");
                return;
            }
        };
        let layers = reply
            .stats
            .into_iter()
            .filter_map(|stats| Some((stats.attributes?.id.into(), stats.writable_layer?)));
        let layers = WritableLayers::new(layers.collect());
        *self.lock() = CachedLayers {
            refreshed_at: Instant::now(),
            layers,
        };
    }

    fn lock(&self) -> MutexGuard<'_, CachedLayers> {
        self.cached.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
