//! The one owner of the proxy's state. It runs on a thread of its own, since the kernel's interfaces block.

mod explain;
mod problems;
#[cfg(test)]
mod scenarios;
mod sync;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use component::console::{Answer, Question};
use component::report::{Report, Table};
use component::tasks::Heartbeat;
use component::{Backoff, Causes, Tasks};
use explain::Explainer;
use jiff::Timestamp;
pub(crate) use problems::Reporter;
use sync::{Synchronizer, Written};
use tokio::sync::oneshot;

use crate::config::{Config, Mode};
use crate::conntrack::Sweeper;
use crate::dataplane::{Error, Kernel};
use crate::health::{NodePorts, Progress};
use crate::metrics::METRICS;
use crate::model::{Store, Update};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// A flush is several transactions, and whoever made it may not have finished.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// Longer than iptables may take, which is the slowest way to write all rules.
const STALL_LIMIT: Duration = Duration::from_secs(6 * 60);

pub(crate) enum Input {
    Cluster(Update),
    /// Someone else may have removed rules.
    FirewallChanged,
    Question(Question, oneshot::Sender<Answer>),
}

pub(crate) struct Reconciler {
    config: Config,
    store: Store,
    rules: Synchronizer<Kernel>,
    progress: Arc<Progress>,
    node_ports: NodePorts,
    conntrack: Sweeper,
    reporter: Reporter,
    /// When the rules are next compared with the kernel's.
    next_check: Instant,
    tasks: Tasks,
    heartbeat: Heartbeat,
}

impl Reconciler {
    pub const TASK: &str = "reconciler";

    pub fn new(
        config: Config,
        kernel: Kernel,
        progress: Arc<Progress>,
        reporter: Reporter,
        tasks: &Tasks,
    ) -> std::io::Result<Self> {
        Ok(Self {
            store: Store::default(),
            rules: Synchronizer::new(kernel),
            node_ports: NodePorts::new(progress.clone(), tasks.clone()),
            progress,
            conntrack: Sweeper::start(config.min_sync_period, tasks)?,
            reporter,
            next_check: Instant::now() + config.sync_period,
            config,
            tasks: tasks.clone(),
            heartbeat: tasks.heartbeat(Self::TASK, STALL_LIMIT),
        })
    }

    /// Runs until the inputs end. `alarm` must send [`Input::FirewallChanged`].
    pub fn run(
        mut self,
        inputs: &Receiver<Input>,
        alarm: impl Fn() + Send + 'static,
    ) -> Result<(), Error> {
        while !self.store.is_complete() {
            let Ok(input) = self.heartbeat.block(|| inputs.recv()) else {
                return Ok(());
            };
            self.take(input);
        }
        self.sync_until_done(inputs);
        // Only now, or the kernel would send us news of every element that we load.
        self.rules.plane().watch_firewall(&self.tasks, alarm)?;
        self.next_check = Instant::now() + SETTLING_TIME;
        loop {
            let until_check = self.next_check.saturating_duration_since(Instant::now());
            match self.heartbeat.block(|| inputs.recv_timeout(until_check)) {
                Ok(input) => self.take(input),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
            self.sync_until_done(inputs);
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Cluster(update) => self.store.apply(update),
            Input::FirewallChanged => {
                self.next_check = self.next_check.min(Instant::now() + SETTLING_TIME)
            }
            Input::Question(question, asker) => drop(asker.send(self.answer(&question))),
        }
    }

    fn answer(&self, Question { topic, subject }: &Question) -> Answer {
        if !self.store.is_complete() {
            return Err(
                "the proxy has not heard from the API server since it started, and has left the rules alone".into()
            );
        }
        let explainer = Explainer {
            store: &self.store,
            here: self.rules.here(),
            problems: self.rules.problems().collect(),
        };
        match topic.as_str() {
            "services" => Ok(explainer.services()),
            "explain" => explainer.explain(subject),
            "verify" => {
                let differences = self
                    .rules
                    .differences()
                    .map_err(|error| Causes(&error).to_string())?;
                let summary = match differences.len() {
                    0 => "The kernel holds what it should.".to_owned(),
                    count => {
                        format!(
                            "The kernel differs in {count} places. A restart of the proxy writes everything again."
                        )
                    }
                };
                let is_well = differences.is_empty();
                let rows = differences
                    .into_iter()
                    .map(|found| [found.place, found.entry, found.fault.to_owned()]);
                Ok(Report {
                    is_well,
                    summary,
                    tables: vec![Table::new("differences", ["place", "entry", "fault"], rows)],
                })
            }
            _ => component::console::unknown(topic),
        }
    }

    fn sync_until_done(&mut self, inputs: &Receiver<Input>) {
        let mut retries = RETRIES;
        self.progress.work_waits();
        loop {
            inputs.try_iter().for_each(|input| self.take(input));
            let Err(error) = self.sync() else { return };
            tracing::error!(error = %Causes(&error), "cannot write the rules; retrying");
            let failures = if self.config.mode == Mode::Iptables {
                &METRICS.iptables_failures
            } else {
                &METRICS.nftables_failures
            };
            failures.inc();
            self.heartbeat
                .block(|| std::thread::sleep(retries.next_pause()));
        }
    }

    fn sync(&mut self) -> Result<(), Error> {
        // A Node that is deleted and comes back should find its rules as they were.
        if let Some(node) = self
            .store
            .node()
            .cloned()
            .or_else(|| self.progress.last_sync().is_none().then(Default::default))
        {
            self.progress.set_node_leaving(node.leaving);
            self.rules.configure(
                &mut self.store,
                self.config.here(&node),
                self.config.network(&node),
            );
        } else {
            self.progress.set_node_leaving(true);
        }
        let checking = Instant::now() >= self.next_check;
        if checking {
            self.rules.check(&mut self.store);
            self.next_check = Instant::now() + self.config.sync_period;
        }
        let begun = Instant::now();
        let Written {
            changes,
            everything,
        } = self.rules.sync(&mut self.store)?;
        let took = begun.elapsed();
        self.conntrack
            .sweep(&changes, everything.as_deref().unwrap_or_default());
        self.node_ports.update(self.rules.network(), &changes);
        if checking || everything.is_some() {
            self.node_ports.refresh(self.rules.network());
        }
        self.reporter.report(self.rules.problems());
        self.progress.synced();
        self.measure(took, everything.is_some(), changes.len());
        if let Some(frontends) = everything {
            tracing::info!(frontends = frontends.len(), ?took, "wrote all rules");
            drop((frontends, changes));
            // Listing the cluster and loading the programs take several times more than the proxy goes on using.
            component::memory::release_free();
        } else if !changes.is_empty() {
            // Under constant change, others get their turn at the kernel's lock, and our batches grow.
            std::thread::sleep(took.min(self.config.min_sync_period));
        }
        Ok(())
    }

    fn measure(&mut self, took: Duration, full: bool, changes: usize) {
        let now = Timestamp::now();
        METRICS.last_sync.set(now.as_duration().as_secs_f64());
        for trigger in self.store.take_triggers() {
            METRICS
                .programming_duration
                .observe(now.duration_since(trigger).as_secs_f64().max(0.0));
        }
        if full || changes > 0 {
            tracing::debug!(changes, ?took, "wrote rules");
            let by_kind = if full {
                &METRICS.full_sync_duration
            } else {
                &METRICS.partial_sync_duration
            };
            by_kind.observe(took.as_secs_f64());
            METRICS.sync_duration.observe(took.as_secs_f64());
        }
    }
}
