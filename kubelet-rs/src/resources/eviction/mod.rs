//! Evicts pods before the node runs out of memory, disk, inodes or PIDs, and pods that exceed their storage limits.

mod disk_pressure;
mod local_storage;
mod memcg_notifier;
mod message;
mod ranking;
mod signals;
mod thresholds;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use component::Tasks;
use component::tasks::{Heartbeat, STALL_TIMEOUT};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::Pod;
use prometheus::{IntCounterVec, opts};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use self::memcg_notifier::MemcgNotifier;
use self::message::Explanation;
use self::signals::{Observations, PressureCondition, Resource, Signal};
use self::thresholds::{MetThreshold, Thresholds};
use super::garbage_collection::GarbageCollector;
use crate::config::Config;
use crate::events::{EventRecorder, EventType};
use crate::machine::{Machine, NodeConditions};
use crate::pod_store::{KillRequest, KillRequests, PodKillReason, PodStore};
use crate::spec::PodExt;
use crate::spec::api_values::EventReason;
use crate::stats::summary::PodStats;
use crate::stats::{StatsConsumer, StatsProvider};

const MEMORY_TASK: &str = "memory-eviction";
const PID_TASK: &str = "pid-eviction";
const DISK_TASK: &str = "disk-eviction";

const MONITORING_INTERVAL: Duration = Duration::from_secs(10);
const MIN_MEMORY_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// The kernel notifies only when memory has already run out. So memory is also polled, often enough that pods which
/// allocate at this rate cannot pass a hard threshold between two polls.
const MAX_MEMORY_GROWTH_BYTES_PER_SECOND: f64 = (2u64 << 30) as f64;
/// How long each step of cleaning up after an eviction may delay the next eviction.
const POD_CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);
/// The shortest grace period that still sends containers their stop signal.
const MIN_GRACE_PERIOD_SECONDS: i64 = 1;

static EVICTIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    component::metrics::register(IntCounterVec::new(
        opts!("kubelet_evictions", "Pods evicted."),
        &["eviction_signal"],
    ))
});

pub(crate) struct EvictionManager {
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) stats: StatsProvider,
    pub(crate) kubepods_cgroup: Option<String>,
    pub(crate) pods: PodStore,
    pub(crate) kill_requests: KillRequests,
    pub(crate) recorder: EventRecorder,
    pub(crate) garbage_collector: GarbageCollector,
    pub(crate) node_conditions: watch::Sender<NodeConditions>,
}

impl EvictionManager {
    /// Each resource has its own task, so that memory and PID eviction never wait for a disk or for the runtime.
    pub(crate) fn spawn(self, tasks: &Tasks) {
        let manager = Arc::new(self);
        let heartbeat = |name| tasks.heartbeat(name, STALL_TIMEOUT);
        tasks.spawn(
            MEMORY_TASK,
            manager.clone().monitor_memory(heartbeat(MEMORY_TASK)),
        );
        tasks.spawn(PID_TASK, manager.clone().monitor_pids(heartbeat(PID_TASK)));
        tasks.spawn(
            DISK_TASK,
            manager.clone().monitor_disks(heartbeat(DISK_TASK)),
        );
        if manager.config.local_storage_capacity_isolation {
            tasks.spawn("storage-limits", manager.enforce_storage_limits());
        }
    }

    async fn monitor_memory(self: Arc<Self>, heartbeat: Heartbeat) {
        let notifiers = self.memcg_notifiers();
        let mut thresholds = Thresholds::new(&self.config);
        loop {
            let memory = self.stats.observe_memory(self.machine.memory());
            let observations = signals::observations([
                (Signal::MemoryAvailable, memory.node),
                (Signal::AllocatableMemoryAvailable, memory.allocatable),
            ]);
            let met =
                self.update_condition(PressureCondition::Memory, &mut thresholds, &observations);
            let _waiting = heartbeat.waiting();
            let interval = match met {
                Some(met) if self.evict_one_pod(met).await => MIN_MEMORY_POLL_INTERVAL,
                Some(_) => MONITORING_INTERVAL,
                None => thresholds
                    .memory_margin(&observations)
                    .map_or(MONITORING_INTERVAL, memory_poll_interval),
            };
            // Notifications cannot shorten this part, so a flood of them does not make the loop spin.
            sleep(MIN_MEMORY_POLL_INTERVAL).await;
            let mut notifications: FuturesUnordered<_> =
                notifiers.iter().map(MemcgNotifier::notified).collect();
            tokio::select! {
                () = sleep(interval.saturating_sub(MIN_MEMORY_POLL_INTERVAL)) => {}
                Some(()) = notifications.next() => {}
            }
        }
    }

    fn memcg_notifiers(&self) -> Vec<MemcgNotifier> {
        let mut notifiers = Vec::new();
        for cgroup in std::iter::once("/").chain(self.kubepods_cgroup.as_deref()) {
            match MemcgNotifier::new(cgroup, self.machine.cgroup_v2) {
                Ok(notifier) => notifiers.push(notifier),
                Err(error) => {
                    tracing::warn!(cgroup, %error, "the kernel will not tell of memory pressure");
                }
            }
        }
        notifiers
    }

    async fn monitor_pids(self: Arc<Self>, heartbeat: Heartbeat) {
        let mut thresholds = Thresholds::new(&self.config);
        loop {
            let pids = self.stats.observe_pids();
            let observations = signals::observations([(Signal::PidAvailable, pids)]);
            let met = self.update_condition(PressureCondition::Pid, &mut thresholds, &observations);
            let _waiting = heartbeat.waiting();
            let has_evicted = match met {
                Some(met) => self.evict_one_pod(met).await,
                None => false,
            };
            if !has_evicted {
                sleep(MONITORING_INTERVAL).await;
            }
        }
    }

    /// Applies the observations, publishes `condition`, and returns the threshold that calls for an eviction.
    fn update_condition(
        &self,
        condition: PressureCondition,
        thresholds: &mut Thresholds,
        observations: &Observations,
    ) -> Option<MetThreshold> {
        let met = thresholds.update(observations, Instant::now());
        let has_pressure = thresholds.has_pressure(condition, Instant::now());
        self.node_conditions.send_if_modified(|node| {
            let published = match condition {
                PressureCondition::Memory => &mut node.pressure.memory,
                PressureCondition::Disk => &mut node.pressure.disk,
                PressureCondition::Pid => &mut node.pressure.pid,
            };
            let has_changed = *published != has_pressure;
            *published = has_pressure;
            has_changed
        });
        met
    }

    fn record_threshold_met(&self, signal: Signal) {
        let message = format!("Attempting to reclaim {}", signal.resource().name());
        self.recorder.node_event(
            EventType::Warning,
            EventReason::EvictionThresholdMet,
            message,
        );
    }

    /// Evicts the first pod in the ranking for memory or PIDs. Returns false if no pod can be evicted.
    async fn evict_one_pod(&self, met: MetThreshold) -> bool {
        self.record_threshold_met(met.signal);
        let resource = met.signal.resource();
        let usage = |stats: &PodStats| match resource {
            Resource::Pids => stats.process_stats.process_count as u64,
            _ => stats.usage.memory.working_set_bytes,
        };
        let summary = self
            .stats
            .cpu_and_memory_summary(StatsConsumer::Eviction)
            .await;
        let snapshots: Vec<_> = summary
            .pods
            .iter()
            .filter_map(|stats| Some((self.pods.by_uid(&stats.pod_ref.uid)?, stats)))
            .collect();
        let candidates = snapshots
            .iter()
            .map(|(snapshot, stats)| (&*snapshot.pod, usage(stats)));
        let Some(pod) = ranking::first_to_evict(resource, candidates) else {
            return false;
        };
        let mut explanation = Explanation::node_low_on_resource(met);
        if resource == Resource::Memory
            && let Some(stats) = summary.pod(&pod.pod_uid())
        {
            explanation.add_memory_usage(pod, stats);
        }
        self.evict_for_threshold(pod, met, explanation).await;
        true
    }

    async fn evict_for_threshold(&self, pod: &Pod, met: MetThreshold, explanation: Explanation) {
        let max_grace_seconds = match self.config.eviction_max_pod_grace_period {
            _ if met.is_hard => Some(0),
            // A negative maximum leaves the pod its own grace period.
            ..0 => None,
            seconds => Some(seconds.max(MIN_GRACE_PERIOD_SECONDS)),
        };
        let request = KillRequest {
            reason: PodKillReason::Eviction,
            message: explanation.message,
            annotations: Some(explanation.annotations),
            max_grace_seconds,
            is_disruption: true,
        };
        self.evict(pod, met.signal.name(), request).await;
    }

    /// Has no heartbeat, because measuring the pods waits for the disk with no timeout, and a slow disk must not make
    /// the node NotReady.
    async fn enforce_storage_limits(self: Arc<Self>) {
        loop {
            sleep(MONITORING_INTERVAL).await;
            let mut limited = self.pods.all();
            limited.retain(|snapshot| {
                !snapshot.pod.is_terminal()
                    && !snapshot.pod.is_critical()
                    && local_storage::has_limits(&snapshot.pod)
            });
            if limited.is_empty() {
                continue;
            }
            let summary = self.stats.summary(StatsConsumer::Eviction).await;
            let has_dedicated_image_fs = self
                .stats
                .filesystems()
                .await
                .layout
                .has_dedicated_image_fs();
            let evictions = limited.iter().filter_map(|snapshot| {
                let pod = &snapshot.pod;
                let stats = summary.pod(&pod.pod_uid())?;
                let exceeded = local_storage::exceeded_limit(pod, stats, has_dedicated_image_fs)?;
                let request = KillRequest {
                    reason: PodKillReason::Eviction,
                    message: exceeded.message,
                    annotations: None,
                    max_grace_seconds: Some(MIN_GRACE_PERIOD_SECONDS),
                    is_disruption: false,
                };
                Some(self.evict(pod, exceeded.signal_name, request))
            });
            join_all(evictions.collect::<Vec<_>>()).await;
        }
    }

    /// Kills the pod, and then removes its containers and logs.
    async fn evict(&self, pod: &Pod, signal: &str, request: KillRequest) {
        let span = pod.span();
        let eviction = async {
            tracing::warn!(signal, "evicting a pod: {}", request.message);
            EVICTIONS.with_label_values(&[signal]).inc();
            self.kill_requests
                .kill_and_wait(&pod.pod_uid(), request, POD_CLEANUP_TIMEOUT)
                .await;
            // If this times out, the rest is removed when the pod is deleted, or under disk pressure.
            let cleanup = self.garbage_collector.clean_up_terminated_pod(pod);
            timeout(POD_CLEANUP_TIMEOUT, cleanup).await.ok();
        };
        eviction.instrument(span).await;
    }
}

/// The time in which the fastest allocation would use up the margin to a hard threshold.
fn memory_poll_interval(margin_bytes: i64) -> Duration {
    let seconds = margin_bytes.max(0) as f64 / MAX_MEMORY_GROWTH_BYTES_PER_SECOND;
    Duration::from_secs_f64(seconds).min(MONITORING_INTERVAL)
}
