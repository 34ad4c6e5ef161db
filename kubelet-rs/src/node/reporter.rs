//! Registers the node, and posts its status: at once when it changes, and otherwise now and then.

use std::sync::Arc;
use std::time::Duration;

use component::tasks::{Heartbeat, STALL_LIMIT};
use component::{Api, Backoff, Causes, Connection, Tasks};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use tokio::sync::watch;
use tokio::time::Instant;

use super::status::{self, Known};
use super::{Facts, registration};
use crate::config::Config;
use crate::devices::Ledger;
use crate::events::{Recorder, Severity};
use crate::machine::{Machine, Strain};
use crate::runtime::translate::dns;
use crate::runtime::{Runtime, cri};
use crate::volumes::Volumes;

const TASK: &str = "node-status";
const DRIFT_PAUSE: Duration = Duration::from_secs(10);
const IMAGES_PERIOD: Duration = Duration::from_secs(30);

pub(crate) struct Reporter {
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) connection: Connection,
    pub(crate) recorder: Recorder,
    pub(crate) runtime: Runtime,
    pub(crate) volumes: Volumes,
    pub(crate) facts: watch::Receiver<Arc<Facts>>,
    pub(crate) devices: watch::Receiver<Ledger>,
    pub(crate) strain: watch::Receiver<Strain>,
    pub(crate) object: watch::Receiver<Option<Arc<Node>>>,
    pub(crate) stalled_tasks: watch::Receiver<Vec<&'static str>>,
}

impl Reporter {
    pub(crate) fn spawn(self, tasks: &Tasks) {
        let images = watch_images(tasks, self.runtime.clone());
        tasks.spawn(TASK, self.run(images, tasks.heartbeat(TASK, STALL_LIMIT)));
    }

    async fn check_resolv_conf(&self) {
        let Some(path) = &self.config.resolv_conf else {
            return;
        };
        let problem = match tokio::fs::read(path).await {
            Ok(file) => dns::excess_searches(&self.config, &String::from_utf8_lossy(&file))
                .map(|excess| format!("Resolv.conf file '{}' contains {excess}", path.display())),
            Err(error) => Some(format!("cannot read {}: {error}", path.display())),
        };
        if let Some(message) = problem {
            self.recorder
                .node(Severity::Warning, "CheckLimitsForResolvConf", message);
        }
    }

    async fn run(mut self, mut images: watch::Receiver<Vec<cri::Image>>, heartbeat: Heartbeat) {
        // The first status should have the images, but must not wait long for them.
        tokio::time::timeout(Duration::from_secs(1), images.changed())
            .await
            .ok();
        let mut in_use = self.volumes.in_use();
        self.recorder
            .node(Severity::Normal, "Starting", "Starting kubelet.");
        self.check_resolv_conf().await;
        if self.config.register_node {
            let first =
                || status::with_times(self.status(&images.borrow(), None), None, Timestamp::now());
            heartbeat
                .wait(registration::register(
                    &self.connection,
                    &self.config,
                    first,
                ))
                .await;
        }
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        let (mut posted, mut due) = (None, Instant::now());
        let mut posted_at = Instant::now();
        let mut last_seen = None;
        // As upstream, a Node that was deleted is not made again before a restart.
        while let Some(node) = heartbeat
            .wait(registration::existing(&mut self.object))
            .await
        {
            let wanted = (
                self.status(&images.borrow_and_update(), Some(&node)),
                self.facts.borrow().runtime.reconnections,
            );
            let is_contradicted = wanted
                .0
                .conditions
                .iter()
                .flatten()
                .any(|own| status::published_condition(Some(&node), own).is_none());
            self.tell_of_node(last_seen.replace(node.clone()).as_deref(), &node);
            // The watch may only be behind our last patch, and a fight with another writer must stay slow.
            let recheck_at = status::has_drifted(&wanted.0, &node).then(|| posted_at + DRIFT_PAUSE);
            let is_due = due.min(recheck_at.unwrap_or(due)) <= Instant::now();
            if posted.as_ref() != Some(&wanted) || is_contradicted || is_due {
                if let Err(error) = self.post(&wanted.0, &node).await {
                    tracing::warn!(error = %Causes(&error), "cannot post the node's status");
                    heartbeat.wait(backoff.wait()).await;
                    continue;
                }
                self.tell_of_changes(posted.as_ref().map(|(status, _)| status), &wanted.0);
                backoff.reset();
                posted_at = Instant::now();
                (posted, due) = (
                    Some(wanted),
                    Instant::now() + self.config.node_status_report_frequency,
                );
            }
            let _waiting = heartbeat.waiting();
            tokio::select! {
                            () = tokio::time::sleep_until(due) => {}
            () = tokio::time::sleep_until(posted_at + DRIFT_PAUSE), if recheck_at.is_some() => {}
                            // k3s waits for a newer heartbeat after it has replaced the certificates.
                            () = self.connection.replaced() => due = Instant::now(),
                            Ok(()) = self.object.changed() => {}
                            Ok(()) = self.facts.changed() => {}
                            Ok(()) = self.strain.changed() => {}
                            Ok(()) = self.devices.changed() => {}
                            Ok(()) = in_use.changed() => {}
                            Ok(()) = images.changed() => {}
                            Ok(()) = self.stalled_tasks.changed() => {}
                        }
        }
    }

    fn status(&self, images: &[cri::Image], published: Option<&Node>) -> NodeStatus {
        status::status(&Known {
            config: &self.config,
            machine: &self.machine,
            facts: &self.facts.borrow(),
            strain: *self.strain.borrow(),
            stalled_tasks: &self.stalled_tasks.borrow(),
            devices: &self.devices.borrow(),
            images,
            volumes_in_use: &self.volumes.in_use().borrow(),
            published,
        })
    }

    async fn post(&self, wanted: &NodeStatus, published: &Node) -> kube::Result<()> {
        let status = status::with_times(wanted.clone(), Some(published), Timestamp::now());
        let api = Api::<Node>::all(self.connection.client().await);
        api.patch_status(&self.config.node_name, &status::patch(&status, published))
            .await
            .map(drop)
    }

    /// Of a reboot, by the first version that is seen, and of cordoning.
    fn tell_of_node(&self, before: Option<&Node>, now: &Node) {
        let name = &self.config.node_name;
        let boot_id = &self.machine.info.boot_id;
        let published = now
            .status
            .as_ref()
            .and_then(|status| status.node_info.as_ref());
        if before.is_none()
            && published.is_some_and(|info| !info.boot_id.is_empty() && info.boot_id != *boot_id)
        {
            let message = format!("Node {name} has been rebooted, boot id: {boot_id}");
            self.recorder.node(Severity::Warning, "Rebooted", message);
        }
        let is_cordoned = |node: &Node| {
            node.spec
                .as_ref()
                .is_some_and(|spec| spec.unschedulable == Some(true))
        };
        if before.is_some_and(is_cordoned) != is_cordoned(now) {
            let reason = if is_cordoned(now) {
                "NodeNotSchedulable"
            } else {
                "NodeSchedulable"
            };
            self.recorder.node(
                Severity::Normal,
                reason,
                format!("Node {name} status is now: {reason}"),
            );
        }
    }

    fn tell_of_changes(&self, before: Option<&NodeStatus>, now: &NodeStatus) {
        let before = before
            .and_then(|status| status.conditions.as_deref())
            .unwrap_or_default();
        for condition in now
            .conditions
            .iter()
            .flatten()
            .filter(|new| !before.iter().any(|old| old.reason == new.reason))
        {
            let reason = condition
                .reason
                .as_deref()
                .unwrap_or_default()
                .replace("Kubelet", "Node");
            if condition.type_ == "Ready" {
                tracing::info!(detail = condition.message, "the node's status is {reason}");
            }
            self.recorder.node(
                Severity::Normal,
                &reason,
                format!("Node {} status is now: {reason}", self.config.node_name),
            );
        }
    }
}

/// In a task of its own, so that a runtime that hangs cannot hold up the status that says so.
fn watch_images(tasks: &Tasks, runtime: Runtime) -> watch::Receiver<Vec<cri::Image>> {
    let (sender, receiver) = watch::channel(Vec::new());
    tasks.spawn("image-list", async move {
        loop {
            if let Ok(listed) = runtime.call(cri::ListImagesRequest::default()).await {
                sender.send_replace(listed.images);
            }
            tokio::time::sleep(IMAGES_PERIOD).await;
        }
    });
    receiver
}
