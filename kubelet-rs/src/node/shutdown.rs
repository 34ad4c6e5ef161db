//! Graceful node shutdown: delays the shutdown with a logind inhibitor lock, and stops pods in order of priority.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use component::Tasks;
use futures::StreamExt;
use futures::future::join_all;
use tokio::sync::watch;

use crate::config::{Config, ShutdownGracePeriodByPodPriority};
use crate::events::{EventRecorder, EventType};
use crate::machine::NodeConditions;
use crate::pod_store::{KillRequest, KillRequests, PodKillReason, PodStore};
use crate::spec::api_values::EventReason;
use crate::spec::{PodExt, SYSTEM_CRITICAL_PRIORITY};

const LOGIND_DROP_IN_DIR: &str = "/etc/systemd/logind.conf.d";
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// Gives the status of the last pods time to reach the API server before the lock is released.
const STATUS_FLUSH_DELAY: Duration = Duration::from_millis(500);

#[zbus::proxy(
    interface = "org.freedesktop.login1.Manager",
    default_service = "org.freedesktop.login1",
    default_path = "/org/freedesktop/login1"
)]
trait Logind {
    fn inhibit(&self, what: &str, who: &str, why: &str, mode: &str) -> zbus::Result<zbus::OwnedFd>;

    #[zbus(property(emits_changed_signal = "false"), name = "InhibitDelayMaxUSec")]
    fn inhibit_delay_max_usec(&self) -> zbus::Result<u64>;

    #[zbus(signal)]
    fn prepare_for_shutdown(&self, is_shutting_down: bool) -> zbus::Result<()>;
}

pub(crate) struct ShutdownManager {
    pub(crate) config: Arc<Config>,
    pub(crate) pods: PodStore,
    pub(crate) kill_requests: KillRequests,
    pub(crate) recorder: EventRecorder,
    pub(crate) node_conditions: watch::Sender<NodeConditions>,
}

impl ShutdownManager {
    /// Does nothing unless a shutdown grace period is configured.
    pub(crate) fn spawn(self, tasks: &Tasks) {
        let periods = grace_periods(&self.config);
        let total: u64 = periods
            .iter()
            .map(|period| period.shutdown_grace_period_seconds)
            .sum();
        if total > 0 {
            tasks.spawn("shutdown", self.run(periods, Duration::from_secs(total)));
        }
    }

    async fn run(self, periods: Vec<ShutdownGracePeriodByPodPriority>, total: Duration) {
        let mut last_error = String::new();
        loop {
            let Err(error) = self.handle_shutdown_signals(&periods, total).await else {
                continue;
            };
            let error = format!("{error:#}");
            if error != last_error {
                tracing::warn!(error, "pods will not be stopped gracefully at a shutdown");
                last_error = error;
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    async fn handle_shutdown_signals(
        &self,
        periods: &[ShutdownGracePeriodByPodPriority],
        total: Duration,
    ) -> Result<()> {
        let bus = zbus::Connection::system()
            .await
            .context("cannot reach the system bus")?;
        let logind = LogindProxy::new(&bus).await?;
        if Duration::from_micros(logind.inhibit_delay_max_usec().await?) < total {
            raise_inhibit_delay(total)
                .await
                .context("cannot raise logind's InhibitDelayMaxSec")?;
        }
        let mut signals = logind.receive_prepare_for_shutdown().await?;
        let inhibit = || {
            logind.inhibit(
                "shutdown",
                "kubelet",
                "Kubelet needs time to handle node shutdown",
                "delay",
            )
        };
        let mut inhibit_lock = Some(inhibit().await?);
        while let Some(signal) = signals.next().await {
            let is_shutting_down = signal.args()?.is_shutting_down;
            self.node_conditions
                .send_modify(|node_conditions| node_conditions.is_shutting_down = is_shutting_down);
            let what = if is_shutting_down {
                "event"
            } else {
                "cancellation"
            };
            self.recorder.node_event(
                EventType::Normal,
                EventReason::Shutdown,
                format!("Shutdown manager detected shutdown {what}"),
            );
            if is_shutting_down {
                self.stop_pods(periods).await;
                // Closing the descriptor lets the shutdown proceed.
                drop(inhibit_lock.take());
            } else {
                inhibit_lock = Some(inhibit().await?);
            }
        }
        anyhow::bail!("the system bus went away")
    }

    async fn stop_pods(&self, periods: &[ShutdownGracePeriodByPodPriority]) {
        tracing::info!("the machine is shutting down: stopping its pods");
        for (index, period) in periods.iter().enumerate() {
            let next_priority = periods.get(index + 1).map(|next| next.priority);
            let mut pods = self.pods.all();
            pods.retain(|snapshot| {
                let priority = snapshot.pod.pod_spec().priority.unwrap_or(0);
                !snapshot.pod.is_terminal() && next_priority.is_none_or(|next| priority < next)
            });
            let seconds = period.shutdown_grace_period_seconds;
            let message = "Pod was terminated in response to imminent node shutdown.".to_owned();
            let request = KillRequest {
                reason: PodKillReason::NodeShutdown,
                annotations: None,
                message,
                // With a grace period of zero, containers would be killed without their stop signal.
                max_grace_seconds: seconds.max(1).try_into().ok(),
                is_disruption: true,
            };
            let uids: Vec<_> = pods.iter().map(|snapshot| snapshot.pod.pod_uid()).collect();
            let stops = uids.iter().map(|uid| {
                self.kill_requests
                    .kill_and_wait(uid, request.clone(), Duration::from_secs(seconds))
            });
            join_all(stops.collect::<Vec<_>>()).await;
        }
        tokio::time::sleep(STATUS_FLUSH_DELAY).await;
    }
}

/// Sorted by priority, lowest first.
fn grace_periods(config: &Config) -> Vec<ShutdownGracePeriodByPodPriority> {
    let mut periods = config.shutdown_grace_period_by_pod_priority.clone();
    if periods.is_empty() {
        let critical = config.shutdown_grace_period_critical_pods;
        let parts = [
            (0, config.shutdown_grace_period.saturating_sub(critical)),
            (SYSTEM_CRITICAL_PRIORITY, critical),
        ];
        periods.extend(
            parts.map(|(priority, time)| ShutdownGracePeriodByPodPriority {
                priority,
                shutdown_grace_period_seconds: time.as_secs(),
            }),
        );
    }
    periods.sort_by_key(|period| period.priority);
    periods
}

/// Writes the same drop-in file as upstream, and makes logind reload its configuration.
async fn raise_inhibit_delay(delay: Duration) -> Result<()> {
    tokio::fs::create_dir_all(LOGIND_DROP_IN_DIR).await?;
    tokio::fs::write(
        format!("{LOGIND_DROP_IN_DIR}/99-kubelet.conf"),
        format!("[Login]\nInhibitDelayMaxSec={}\n", delay.as_secs()),
    )
    .await?;
    let reload = ("systemd-logind.service", "main", nix::libc::SIGHUP);
    Ok(crate::machine::systemd::call("KillUnit", &reload).await?)
}
