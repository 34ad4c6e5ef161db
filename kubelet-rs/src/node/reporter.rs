//! Registers the node, and reports its status on every change and at least once per `nodeStatusReportFrequency`.

use std::sync::Arc;
use std::time::Duration;

use component::tasks::{Heartbeat, STALL_TIMEOUT};
use component::{Api, Backoff, Causes, ClientHandle, Tasks};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::Instant;

use super::state::NodeState;
use super::status::{self, READY_CONDITION, StatusInputs};
use super::{registration, status_patch};
use crate::config::Config;
use crate::devices::DeviceState;
use crate::events::{EventRecorder, EventType};
use crate::machine::{Machine, NodeConditions};
use crate::runtime::translate::dns;
use crate::runtime::{Runtime, cri};
use crate::spec::api_values::{ConditionStatus, EventReason, NodeConditionReason};
use crate::volumes::VolumeManager;

const TASK: &str = "node-status";
/// How long after a report a Node that has drifted is corrected. The watch may just be lagging behind that report,
/// and a conflict with another writer must not become a tight loop.
const DRIFT_CORRECTION_DELAY: Duration = Duration::from_secs(10);
const IMAGE_LIST_PERIOD: Duration = Duration::from_secs(30);
/// How long the first status waits for the list of images.
const FIRST_IMAGE_LIST_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// k3s's NetworkPolicy controller starts soon after the kubelet, and then waits for a heartbeat that is newer than
/// itself. Our first report usually comes before that, so for this long a k3s node reports more often.
const K3S_START_PERIOD: Duration = Duration::from_secs(120);
const K3S_REPORT_INTERVAL: Duration = Duration::from_secs(3);

/// A change in either field triggers a report.
#[derive(PartialEq)]
struct StatusReport {
    status: NodeStatus,
    runtime_reconnections: u32,
}

pub(crate) struct NodeStatusReporter {
    pub(crate) config: Arc<Config>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) connection: ClientHandle,
    pub(crate) recorder: EventRecorder,
    pub(crate) runtime: Runtime,
    pub(crate) volumes: VolumeManager,
    pub(crate) node_state: watch::Receiver<Arc<NodeState>>,
    pub(crate) devices: watch::Receiver<DeviceState>,
    pub(crate) node_conditions: watch::Receiver<NodeConditions>,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    pub(crate) stalled_tasks: watch::Receiver<Vec<&'static str>>,
}

impl NodeStatusReporter {
    pub(crate) fn spawn(self, tasks: &Tasks) {
        let images = watch_images(tasks, self.runtime.clone());
        tasks.spawn(TASK, self.run(images, tasks.heartbeat(TASK, STALL_TIMEOUT)));
    }

    async fn check_resolv_conf(&self) {
        let Some(path) = &self.config.resolv_conf else {
            return;
        };
        let problem = match tokio::fs::read(path).await {
            Ok(file) => dns::check_search_limits(&self.config, &String::from_utf8_lossy(&file))
                .map(|excess| format!("Resolv.conf file '{}' contains {excess}", path.display())),
            Err(error) => Some(format!("cannot read {}: {error}", path.display())),
        };
        if let Some(message) = problem {
            self.recorder.node_event(
                EventType::Warning,
                EventReason::CheckLimitsForResolvConf,
                message,
            );
        }
    }

    async fn run(mut self, mut images: watch::Receiver<Vec<cri::Image>>, heartbeat: Heartbeat) {
        tokio::time::timeout(FIRST_IMAGE_LIST_TIMEOUT, images.changed())
            .await
            .ok();
        let mut in_use = self.volumes.volumes_in_use();
        self.recorder.node_event(
            EventType::Normal,
            EventReason::Starting,
            "Starting kubelet.",
        );
        self.check_resolv_conf().await;
        if self.config.register_node {
            let initial_status = || {
                let status = self.status(&images.borrow(), None);
                status_patch::with_condition_times(status, None, Timestamp::now())
            };
            let register = registration::register(&self.connection, &self.config, initial_status);
            heartbeat.wait(register).await;
        } else {
            heartbeat.wait(self.label_existing_node()).await;
        }
        let registered_at = Instant::now();
        let mut backoff = RETRY_BACKOFF;
        let mut last_report: Option<StatusReport> = None;
        let mut last_report_at = Instant::now();
        let mut next_report_at = Instant::now();
        let mut previous_node = None;
        // As upstream, a Node that was deleted is not registered again until the kubelet restarts.
        while let Some(node) = heartbeat
            .wait(registration::wait_for_node(&mut self.node))
            .await
        {
            let status = self.status(&images.borrow_and_update(), Some(&node));
            let report = StatusReport {
                status,
                runtime_reconnections: self.node_state.borrow().runtime.reconnections,
            };
            self.record_node_events(previous_node.as_deref(), &node);
            previous_node = Some(node.clone());

            let has_changed = last_report.as_ref() != Some(&report)
                || status_patch::conditions_differ(&report.status, &node);
            let has_drifted = status_patch::has_drifted(&report.status, &node);
            let now = Instant::now();
            let is_due = next_report_at <= now
                || (has_drifted && last_report_at + DRIFT_CORRECTION_DELAY <= now);
            if has_changed || is_due {
                if let Err(error) = self.patch_status(&report.status, &node).await {
                    tracing::warn!(error = %Causes(&error), "cannot post the node's status");
                    heartbeat.wait(backoff.wait()).await;
                    continue;
                }
                let last_status = last_report.as_ref().map(|last| &last.status);
                self.record_condition_events(last_status, &report.status);
                backoff.reset();
                last_report = Some(report);
                last_report_at = Instant::now();
                next_report_at = last_report_at + self.config.node_status_report_frequency;
            }
            if registered_at.elapsed() < K3S_START_PERIOD && is_k3s(&node) {
                next_report_at = next_report_at.min(last_report_at + K3S_REPORT_INTERVAL);
            }

            let correct_drift_at = last_report_at + DRIFT_CORRECTION_DELAY;
            let _waiting = heartbeat.waiting();
            tokio::select! {
                () = tokio::time::sleep_until(next_report_at) => {}
                () = tokio::time::sleep_until(correct_drift_at), if has_drifted => {}
                // After it has replaced the certificates, k3s waits for a newer heartbeat time.
                () = self.connection.replaced() => next_report_at = Instant::now(),
                Ok(()) = self.node.changed() => {}
                Ok(()) = self.node_state.changed() => {}
                Ok(()) = self.node_conditions.changed() => {}
                Ok(()) = self.devices.changed() => {}
                Ok(()) = in_use.changed() => {}
                Ok(()) = images.changed() => {}
                Ok(()) = self.stalled_tasks.changed() => {}
            }
        }
    }

    /// For `registerNode: false`. The label is not worth holding the status back for, so this tries once.
    async fn label_existing_node(&mut self) {
        registration::wait_for_node(&mut self.node).await;
        let api = Api::all(self.connection.client().await);
        let version = Some(registration::VERSION_LABEL_VALUE);
        let labelled = registration::set_version_label(&api, &self.config.node_name, version);
        if let Err(error) = labelled.await {
            tracing::warn!(error = %Causes(&error), "cannot label the node with our version");
        }
    }

    fn status(&self, images: &[cri::Image], published: Option<&Node>) -> NodeStatus {
        status::status(&StatusInputs {
            config: &self.config,
            machine: &self.machine,
            node_state: &self.node_state.borrow(),
            node_conditions: *self.node_conditions.borrow(),
            stalled_tasks: &self.stalled_tasks.borrow(),
            devices: &self.devices.borrow(),
            images,
            volumes_in_use: &self.volumes.volumes_in_use().borrow(),
            published,
        })
    }

    async fn patch_status(&self, desired: &NodeStatus, published: &Node) -> kube::Result<()> {
        let status =
            status_patch::with_condition_times(desired.clone(), Some(published), Timestamp::now());
        let api = Api::<Node>::all(self.connection.client().await);
        let patch = status_patch::patch(&status, published);
        api.patch_status(&self.config.node_name, &patch).await?;
        Ok(())
    }

    /// Records an event if the first version of the Node shows a reboot, and whenever it is cordoned or uncordoned.
    fn record_node_events(&self, before: Option<&Node>, now: &Node) {
        let name = &self.config.node_name;
        let boot_id = &self.machine.system_info.boot_id;
        let published = now
            .status
            .as_ref()
            .and_then(|status| status.node_info.as_ref());
        if before.is_none()
            && published.is_some_and(|info| !info.boot_id.is_empty() && info.boot_id != *boot_id)
        {
            let message = format!("Node {name} has been rebooted, boot id: {boot_id}");
            self.recorder
                .node_event(EventType::Warning, EventReason::Rebooted, message);
        }
        let is_cordoned = |node: &Node| {
            node.spec
                .as_ref()
                .is_some_and(|spec| spec.unschedulable == Some(true))
        };
        if before.is_some_and(is_cordoned) != is_cordoned(now) {
            let reason = if is_cordoned(now) {
                EventReason::NodeNotSchedulable
            } else {
                EventReason::NodeSchedulable
            };
            self.recorder.node_event(
                EventType::Normal,
                reason,
                format!("Node {name} status is now: {reason}"),
            );
        }
    }

    fn record_condition_events(&self, before: Option<&NodeStatus>, now: &NodeStatus) {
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
                .and_then(NodeConditionReason::parse);
            let Some(reason) = reason.map(NodeConditionReason::event_reason) else {
                continue;
            };
            if condition.type_ == READY_CONDITION {
                let detail = &condition.message;
                if ConditionStatus::is_true(&condition.status) {
                    tracing::info!(detail, "the node's status is {reason}");
                } else {
                    tracing::warn!(detail, "the node's status is {reason}");
                }
            }
            self.recorder.node_event(
                EventType::Normal,
                reason,
                format!("Node {} status is now: {reason}", self.config.node_name),
            );
        }
    }
}

/// k3s sets this annotation just before it starts its network.
fn is_k3s(node: &Node) -> bool {
    node.annotations().contains_key("k3s.io/node-args")
}

/// Lists images in a separate task, so that a hung runtime cannot delay the status that reports it as down.
fn watch_images(tasks: &Tasks, runtime: Runtime) -> watch::Receiver<Vec<cri::Image>> {
    let (sender, receiver) = watch::channel(Vec::new());
    tasks.spawn("image-list", async move {
        loop {
            if let Ok(listed) = runtime.call(cri::ListImagesRequest::default()).await {
                sender.send_replace(listed.images);
            }
            tokio::time::sleep(IMAGE_LIST_PERIOD).await;
        }
    });
    receiver
}
