//! The size of containers' writable layers. The runtime gives it only with all its other figures, which is slow.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use component::Tasks;
use futures::FutureExt;
use tokio::time::Instant;

use crate::registry::Registry;
use crate::runtime::{Runtime, cri};

/// containerd measures them no more often.
const RUNTIMES_PERIOD: Duration = Duration::from_secs(10);
/// After that, the last answer has to do.
const TIMEOUT: Duration = Duration::from_secs(30);

/// By container ID.
pub(super) type Layers = Arc<HashMap<String, cri::FilesystemUsage>>;

#[derive(Clone)]
pub(super) struct LayerMeter {
    tasks: Tasks,
    runtime: Runtime,
    pods: Registry,
    /// With the time at which the runtime was last asked.
    latest: Arc<Mutex<(Instant, Layers)>>,
}

impl LayerMeter {
    pub(super) fn new(tasks: Tasks, runtime: Runtime, pods: Registry) -> Self {
        Self {
            tasks,
            runtime,
            pods,
            latest: Arc::new(Mutex::new((Instant::now(), Layers::default()))),
        }
    }

    /// Gives the last answer, and asks for the next meanwhile, unless that is too old or lacks a running container.
    pub(super) async fn read(&self, oldest: Duration) -> Layers {
        let (asked_at, layers) = self.latest().clone();
        if asked_at.elapsed() >= oldest
            || self
                .pods
                .running_containers()
                .iter()
                .any(|run| !layers.contains_key(&run.id))
        {
            return self.clone().ask().await;
        }
        if asked_at.elapsed() >= RUNTIMES_PERIOD {
            self.latest().0 = Instant::now();
            self.tasks
                .spawn_finite("layer-stats", self.clone().ask().map(drop));
        }
        layers
    }

    async fn ask(self) -> Layers {
        let (runtime, all) = (&self.runtime, cri::ListContainerStatsRequest::default());
        let reply = match runtime.call_within(TIMEOUT, all).await {
            Ok(reply) => reply,
            Err(error) => {
                tracing::warn!(%error, "cannot measure containers' files");
                return self.latest().1.clone();
            }
        };
        let layers = reply
            .stats
            .into_iter()
            .filter_map(|stats| Some((stats.attributes?.id, stats.writable_layer?)));
        let layers = Layers::new(layers.collect());
        *self.latest() = (Instant::now(), layers.clone());
        layers
    }

    fn latest(&self) -> MutexGuard<'_, (Instant, Layers)> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
