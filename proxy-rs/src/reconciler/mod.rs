//! The sync loop, which owns the proxy's state. It has its own thread, because programming the kernel blocks.

mod console;
mod explain;
mod failures;
#[cfg(test)]
mod scenarios;
mod sync;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use component::console::Request;
use component::report::Report;
use component::tasks::Heartbeat;
use component::{Backoff, Causes, Tasks};
pub(crate) use console::RequestError;
use failures::FailureReporter;
use jiff::Timestamp;
use sync::{RuleSyncer, SyncResult};
use tokio::sync::oneshot;

use crate::config::{Config, ProxyMode};
use crate::conntrack::ConntrackCleaner;
use crate::dataplane::{Error, Kernel};
use crate::events::{EventReason, EventRecorder};
use crate::health::{ProxyHealth, ServiceHealthServer};
use crate::metrics::METRICS;
use crate::model::{Node, ObjectEvent, Store};
use crate::offline::{self, OfflineStore};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// The wait between a firewall change and the check of our rules, since a flush takes several transactions.
const FIREWALL_CHECK_DELAY: Duration = Duration::from_millis(100);
/// Longer than the timeout of `iptables-restore`, which is the slowest way to do a full sync.
const STALL_TIMEOUT: Duration = Duration::from_secs(6 * 60);

pub(crate) enum Message {
    Watch(ObjectEvent),
    /// Another program may have removed our rules.
    FirewallChanged,
    /// From the operator's socket, with the channel for the answer.
    Console(Request, oneshot::Sender<Result<Report, RequestError>>),
}

pub(crate) struct Reconciler {
    config: Config,
    store: Store,
    offline: Option<OfflineStore>,
    syncer: RuleSyncer<Kernel>,
    health: Arc<ProxyHealth>,
    service_health: ServiceHealthServer,
    conntrack: ConntrackCleaner,
    failure_reporter: FailureReporter,
    algorithm_reporter: FailureReporter,
    /// When to check next that our rules are still in the kernel.
    next_check: Instant,
    tasks: Tasks,
    heartbeat: Heartbeat,
}

impl Reconciler {
    pub const TASK: &str = "reconciler";

    pub fn new(
        config: Config,
        kernel: Kernel,
        health: Arc<ProxyHealth>,
        events: &EventRecorder,
        tasks: &Tasks,
    ) -> std::io::Result<Self> {
        if !config.offline_autonomy {
            offline::wipe();
        }
        let offline = config.offline_autonomy.then(|| OfflineStore::start(tasks));
        Ok(Self {
            store: Store::default(),
            offline: offline.transpose()?,
            syncer: RuleSyncer::new(kernel),
            service_health: ServiceHealthServer::new(health.clone(), tasks.clone()),
            health,
            conntrack: ConntrackCleaner::start(config.min_sync_period, tasks)?,
            failure_reporter: FailureReporter::new(
                events.clone(),
                EventReason::FailedToProgram,
                "cannot program a Service",
            ),
            algorithm_reporter: FailureReporter::new(
                events.clone(),
                EventReason::InvalidAlgorithm,
                "ignoring a setting of a Service",
            ),
            next_check: Instant::now() + config.sync_period,
            config,
            tasks: tasks.clone(),
            heartbeat: tasks.heartbeat(Self::TASK, STALL_TIMEOUT),
        })
    }

    /// Runs until the channel is closed. `on_firewall_change` must send [`Message::FirewallChanged`].
    pub fn run(
        mut self,
        messages: &Receiver<Message>,
        on_firewall_change: impl Fn() + Send + 'static,
    ) -> Result<(), Error> {
        while !self.store.has_synced()
            && !self.offline.as_ref().is_some_and(OfflineStore::is_offline)
        {
            if !self.wait(messages, self.config.sync_period) {
                return Ok(());
            }
        }
        if self.store.node().is_none() {
            tracing::warn!(
                node = self.config.node_name,
                "there is no Node of this name yet, so no endpoint counts as local; check --hostname-override"
            );
        }
        self.sync_with_retry(messages);
        // Subscribe only after the first sync, or the kernel would notify us of every element that it writes.
        self.syncer
            .data_plane()
            .watch_firewall(&self.tasks, on_firewall_change)?;
        self.next_check = Instant::now() + FIREWALL_CHECK_DELAY;
        while self.wait(
            messages,
            self.next_check.saturating_duration_since(Instant::now()),
        ) {
            self.sync_with_retry(messages);
        }
        Ok(())
    }

    /// Handles the next message, if one comes in time, and then the offline store. False if the channel is closed.
    fn wait(&mut self, messages: &Receiver<Message>, mut timeout: Duration) -> bool {
        if let Some(due) = self.offline.as_ref().and_then(OfflineStore::due_at) {
            timeout = timeout.min(due.saturating_duration_since(Instant::now()));
        }
        match self
            .heartbeat
            .wait_blocking(|| messages.recv_timeout(timeout))
        {
            Ok(message) => self.handle(message),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return false,
        }
        if let Some(offline) = &mut self.offline {
            offline.advance(&mut self.store);
        }
        true
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Watch(event) => {
                self.store.apply(event);
                self.offline
                    .iter_mut()
                    .for_each(OfflineStore::record_change);
            }
            Message::FirewallChanged => {
                self.next_check = self.next_check.min(Instant::now() + FIREWALL_CHECK_DELAY)
            }
            Message::Console(request, reply) => {
                let answer = console::answer(&request, &self.store, &self.syncer);
                // The operator may have disconnected.
                reply.send(answer).ok();
            }
        }
    }

    fn sync_with_retry(&mut self, messages: &Receiver<Message>) {
        let mut backoff = RETRY_BACKOFF;
        self.health.record_queued();
        loop {
            messages.try_iter().for_each(|message| self.handle(message));
            let Err(error) = self.sync() else { return };
            tracing::error!(error = %Causes(&error), "cannot write the rules; retrying");
            let failures = if self.config.mode == ProxyMode::Iptables {
                &METRICS.iptables_restore_failures
            } else {
                &METRICS.nftables_sync_failures
            };
            failures.inc();
            self.heartbeat
                .wait_blocking(|| std::thread::sleep(backoff.next_delay()));
        }
    }

    fn sync(&mut self) -> Result<(), Error> {
        self.apply_node();
        let is_check_due = Instant::now() >= self.next_check;
        if is_check_due {
            self.syncer.check(&mut self.store);
            self.next_check = Instant::now() + self.config.sync_period;
        }
        let started = Instant::now();
        let SyncResult { changes, full_sync } = self.syncer.sync(&mut self.store)?;
        let took = started.elapsed();
        self.conntrack
            .clean_stale_entries(&changes, full_sync.as_deref().unwrap_or_default());
        self.service_health.update(self.syncer.network(), &changes);
        if is_check_due || full_sync.is_some() {
            self.service_health.sync_listeners(self.syncer.network());
        }
        self.failure_reporter.report(self.syncer.failures());
        METRICS
            .unprogrammed_services
            .set(self.failure_reporter.service_count() as i64);
        self.algorithm_reporter
            .report(self.syncer.invalid_algorithms());
        self.health.record_synced();
        self.record_metrics(took, full_sync.is_some(), changes.len());
        if let Some(frontends) = full_sync {
            tracing::info!(frontends = frontends.len(), ?took, "wrote all rules");
            // Return memory to the system. Listing the cluster and loading the programs need several times the
            // steady-state amount.
            drop(frontends);
            drop(changes);
            component::memory::trim_heap();
        } else if !changes.is_empty() {
            // Pause, so that under constant change other programs can get the kernel's lock, and changes are batched.
            std::thread::sleep(took.min(self.config.min_sync_period));
        }
        Ok(())
    }

    /// Passes the Node's current state to the health endpoints and the rules.
    fn apply_node(&mut self) {
        let node = match self.store.node() {
            Some(node) => node.clone(),
            // The first sync cannot wait for a Node that does not exist yet.
            None if self.health.last_sync().is_none() => Node::default(),
            // The Node was deleted. Keep its last settings, so that the rules are unchanged if it is created again.
            None => return self.health.set_node_eligible(false),
        };
        self.health.set_node_eligible(!node.is_being_deleted);
        self.syncer.configure(
            &mut self.store,
            self.config.local_node(&node),
            self.config.network(&node),
        );
    }

    fn record_metrics(&mut self, took: Duration, is_full_sync: bool, changes: usize) {
        let now = Timestamp::now();
        METRICS
            .last_sync_timestamp
            .set(now.as_duration().as_secs_f64());
        for trigger_time in self.store.take_trigger_times() {
            METRICS
                .network_programming_duration
                .observe(now.duration_since(trigger_time).as_secs_f64().max(0.0));
        }
        if is_full_sync || changes > 0 {
            tracing::debug!(changes, ?took, "wrote rules");
            let duration_by_kind = if is_full_sync {
                &METRICS.full_sync_duration
            } else {
                &METRICS.partial_sync_duration
            };
            duration_by_kind.observe(took.as_secs_f64());
            METRICS.sync_duration.observe(took.as_secs_f64());
        }
    }
}
