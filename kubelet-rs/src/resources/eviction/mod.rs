//! Evicts pods before the node runs out of memory, disk, inodes or process IDs, and those that break their own limits.

mod alarm;
mod disks;
mod thresholds;
mod victims;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::Tasks;
use component::tasks::{Heartbeat, STALL_LIMIT};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use prometheus::{IntCounterVec, opts};
use tokio::sync::watch;
use tokio::time::Instant;

use self::alarm::Alarm;
use self::thresholds::{Breach, Readings, Signal, Thresholds};
use super::garbage::Collector;
use crate::config::Config;
use crate::events::{Recorder, Severity};
use crate::machine::{Machine, Pressure, Strain};
use crate::registry::{Failure, Orders, Registry};
use crate::spec::PodExt;
use crate::stats::{Headroom, Reader, Stats};

const PERIOD: Duration = Duration::from_secs(10);
/// The kernel tells only of memory that has run out, so it is also read again before pods that take this many bytes a second could cross a hard threshold.
const FASTEST_GROWTH: f64 = (2u64 << 30) as f64;
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// How long one eviction may hold back the next.
const PATIENCE: Duration = Duration::from_secs(30);

static EVICTIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    component::metrics::register(IntCounterVec::new(
        opts!("kubelet_evictions", "Pods evicted."),
        &["eviction_signal"],
    ))
});

pub(crate) struct Evictor {
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) stats: Stats,
    pub(crate) all_pods_cgroup: String,
    pub(crate) pods: Registry,
    pub(crate) orders: Orders,
    pub(crate) recorder: Recorder,
    pub(crate) collector: Collector,
    pub(crate) strain: watch::Sender<Strain>,
}

impl Evictor {
    /// Each resource has a task of its own, so that memory and process IDs never wait for a disk or for the runtime.
    pub(crate) fn spawn(self, tasks: &Tasks) {
        let evictor = Arc::new(self);
        let heartbeat = |name| (name, tasks.heartbeat(name, STALL_LIMIT));
        let (name, memory) = heartbeat("memory-eviction");
        tasks.spawn(name, evictor.clone().guard_memory(memory));
        let (name, pids) = heartbeat("pid-eviction");
        tasks.spawn(name, evictor.clone().guard_pids(pids));
        let (name, disks) = heartbeat("disk-eviction");
        tasks.spawn(name, evictor.clone().guard_disks(disks));
        if evictor.config.local_storage_capacity_isolation {
            tasks.spawn("storage-limits", evictor.enforce_storage_limits());
        }
    }

    async fn guard_memory(self: Arc<Self>, heartbeat: Heartbeat) {
        let alarms = ["/", &self.all_pods_cgroup].map(|cgroup| {
            let unset =
                |error: &std::io::Error| tracing::info!(cgroup, %error, "the kernel will not tell of memory pressure");
            Alarm::set(cgroup, self.machine.cgroup_v2).inspect_err(unset).ok()
        });
        let mut thresholds = Thresholds::new(&self.config);
        loop {
            let (node, pods) = self.stats.memory_headroom(self.machine.memory());
            let readings: Readings = [(Signal::Memory, node), (Signal::PodsMemory, pods)]
                .into_iter()
                .filter_map(known)
                .collect();
            let breach = self.judge(&mut thresholds, &readings, |pressure| &mut pressure.memory);
            let _waiting = heartbeat.waiting();
            let pause = match (breach, thresholds.memory_margin(&readings)) {
                (Some(breach), _) if self.evict_for(breach).await => SHORTEST_PAUSE,
                (Some(_), _) | (None, None) => PERIOD,
                (None, Some(margin)) => {
                    Duration::from_secs_f64(margin.max(0) as f64 / FASTEST_GROWTH)
                }
            };
            tokio::time::sleep(SHORTEST_PAUSE).await;
            let mut ringing: FuturesUnordered<_> =
                alarms.iter().flatten().map(Alarm::rings).collect();
            tokio::select! {
                () = tokio::time::sleep(pause.min(PERIOD).saturating_sub(SHORTEST_PAUSE)) => {}
                Some(()) = ringing.next() => {}
            }
        }
    }

    async fn guard_pids(self: Arc<Self>, heartbeat: Heartbeat) {
        let mut thresholds = Thresholds::new(&self.config);
        loop {
            let readings = known((Signal::Pids, Headroom::of_process_ids()))
                .into_iter()
                .collect();
            let breach = self.judge(&mut thresholds, &readings, |pressure| &mut pressure.pids);
            heartbeat.wait(self.evict_or_rest(breach)).await;
        }
    }

    /// Also publishes the one kind of pressure that the readings are about.
    fn judge(
        &self,
        thresholds: &mut Thresholds,
        readings: &Readings,
        kind: fn(&mut Pressure) -> &mut bool,
    ) -> Option<Breach> {
        let breach = thresholds.update(readings, Instant::now());
        let holds = *kind(&mut thresholds.pressure(Instant::now()));
        self.strain.send_if_modified(|strain| {
            std::mem::replace(kind(&mut strain.pressure), holds) != holds
        });
        breach
    }

    async fn evict_or_rest(&self, breach: Option<Breach>) {
        match breach {
            Some(breach) if self.evict_for(breach).await => {}
            _ => tokio::time::sleep(PERIOD).await,
        }
    }

    fn announce(&self, signal: Signal) {
        let message = format!("Attempting to reclaim {}", signal.resource());
        self.recorder
            .node(Severity::Warning, "EvictionThresholdMet", message);
    }

    /// For memory or process IDs. Whether there was a pod to evict.
    async fn evict_for(&self, breach: Breach) -> bool {
        let signal = breach.signal;
        self.announce(signal);
        let summary = self.stats.brief_summary(Reader::Eviction).await;
        let snapshots: Vec<_> = summary
            .pods
            .iter()
            .filter_map(|stats| Some((self.pods.by_uid(&stats.pod_ref.uid)?, stats)))
            .collect();
        let candidates = snapshots
            .iter()
            .map(|(snapshot, stats)| (&*snapshot.pod, victims::usage(signal, stats)));
        let Some(pod) = victims::choose(signal, candidates) else {
            return false;
        };
        let stats = summary
            .pods
            .iter()
            .find(|stats| stats.pod_ref.uid == pod.pod_uid());
        let blame = stats
            .filter(|_| signal != Signal::Pids)
            .map(|stats| victims::blame_for_memory(pod, stats));
        self.evict_victim(pod, breach, &blame.unwrap_or_default())
            .await;
        true
    }

    async fn evict_victim(&self, pod: &Pod, breach: Breach, blame: &str) {
        let grace = match self.config.eviction_max_pod_grace_period {
            _ if breach.is_hard => Some(0),
            ..0 => None,
            // With none at all, which is the default, the containers would not even be signalled.
            most => Some(most.max(1)),
        };
        self.evict(
            pod,
            breach.signal.name(),
            victims::explain(breach) + blame,
            grace,
            true,
        )
        .await;
    }

    async fn enforce_storage_limits(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            let mut limited = self.pods.all();
            limited.retain(|snapshot| {
                !snapshot.pod.has_finished()
                    && !snapshot.pod.is_critical()
                    && victims::has_storage_limits(&snapshot.pod)
            });
            if limited.is_empty() {
                continue;
            }
            let summary = self.stats.summary(Reader::Eviction).await;
            let disks = self.stats.disks().await;
            let evictions = limited.iter().filter_map(|snapshot| {
                let stats = summary
                    .pods
                    .iter()
                    .find(|stats| stats.pod_ref.uid == snapshot.pod.pod_uid())?;
                let (signal, message) =
                    victims::broken_storage_limit(&snapshot.pod, stats, disks.are_one)?;
                Some(self.evict(&snapshot.pod, signal, message, Some(1), false))
            });
            futures::future::join_all(evictions.collect::<Vec<_>>()).await;
        }
    }

    async fn evict(
        &self,
        pod: &Pod,
        signal: &str,
        message: String,
        grace_seconds: Option<i64>,
        is_disruption: bool,
    ) {
        tracing::warn!(pod = pod.full_name(), signal, "evicting a pod: {message}");
        EVICTIONS.with_label_values(&[signal]).inc();
        self.orders
            .end(
                pod.pod_uid(),
                Failure {
                    reason: "Evicted",
                    message,
                    grace_seconds,
                    is_disruption,
                },
                PATIENCE,
            )
            .await;
        // What a slow runtime leaves goes when the pod is deleted, or under disk pressure.
        tokio::time::timeout(PATIENCE, self.collector.remove_remains(pod))
            .await
            .ok();
    }
}

fn known((signal, reading): (Signal, Option<Headroom>)) -> Option<(Signal, Headroom)> {
    // Some file systems have no fixed number of inodes.
    Some((signal, reading.filter(|reading| reading.capacity > 0)?))
}
