//! Answers the `pods`, `explain` and `topology` commands on the operator's socket.

mod diagnosis;
mod topology;

use std::time::Duration;

use component::GoDuration;
use component::console::{Request, UnknownSubcommand};
use component::report::{Report, Table};
use jiff::Timestamp;

use crate::allocation::Allocator;
use crate::devices::DeviceManager;
use crate::dra::DraManager;
use crate::events::EventRecorder;
use crate::pod_store::{PodSnapshot, PodStore};
use crate::spec::api_values::{ConditionType, PodPhase};
use crate::spec::{PodExt, container_statuses};
use crate::volumes::VolumeManager;

pub(crate) const SOCKET_PATH: &str = "/run/kubelet-rs/console.sock";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("this node has no pod {namespace}/{name}")]
    PodNotFound { namespace: String, name: String },
    #[error(transparent)]
    UnknownSubcommand(#[from] UnknownSubcommand),
}

#[derive(Clone)]
pub(crate) struct Explainer {
    pub(crate) pods: PodStore,
    pub(crate) recorder: EventRecorder,
    pub(crate) volumes: VolumeManager,
    pub(crate) allocator: Allocator,
    pub(crate) devices: DeviceManager,
    pub(crate) dra: DraManager,
}

impl Explainer {
    pub(crate) fn answer(
        &self,
        Request {
            subcommand,
            argument,
        }: &Request,
    ) -> Result<Report, Error> {
        match subcommand.as_str() {
            "pods" => Ok(self.list()),
            "topology" => Ok(self.topology()),
            "explain" => {
                let (namespace, name) = argument.split_once('/').unwrap_or(("default", argument));
                let found = self.pods.by_name(namespace, name);
                let snapshot = found.ok_or_else(|| Error::PodNotFound {
                    namespace: namespace.to_owned(),
                    name: name.to_owned(),
                })?;
                Ok(self.explain(&snapshot))
            }
            _ => Err(UnknownSubcommand(subcommand.clone()).into()),
        }
    }

    /// Why the pod is not ready, or `None` if it is ready or has succeeded.
    fn diagnose(&self, snapshot: &PodSnapshot) -> Option<String> {
        let uid = snapshot.pod.pod_uid();
        let problem = diagnosis::diagnose(
            snapshot,
            &self.recorder.history.events_of(&uid),
            self.volumes.pending_mount_message(&uid),
            self.dra.pending_message(&uid),
        )?;
        Some(
            match snapshot.next_retry_at.filter(|due| *due > Timestamp::now()) {
                Some(due) => format!(
                    "{problem}; the next try is in {}",
                    format_interval(Timestamp::now(), due)
                ),
                None => problem,
            },
        )
    }

    fn list(&self) -> Report {
        let row = |snapshot: &PodSnapshot| {
            let pod = &snapshot.pod;
            let problem = self.diagnose(snapshot);
            let status = pod.pod_status();
            let ready = ConditionType::Ready.find_in(status);
            let since = ready
                .and_then(|ready| ready.last_transition_time.as_ref())
                .or(status.start_time.as_ref());
            let state = match PodPhase::of(status) {
                _ if pod.metadata.deletion_timestamp.is_some() => "Terminating",
                Some(PodPhase::Running) if problem.is_none() => "Ready",
                _ => status.phase.as_deref().unwrap_or_default(),
            };
            let since = since
                .map(|time| format_interval(time.0, Timestamp::now()))
                .unwrap_or_default();
            [
                pod.full_name(),
                state.to_owned(),
                since,
                problem.unwrap_or_default(),
            ]
        };
        let mut rows: Vec<_> = self
            .pods
            .all()
            .iter()
            .map(|snapshot| row(snapshot))
            .collect();
        rows.sort();
        let with_problems = rows
            .iter()
            .filter(|[.., problem]| !problem.is_empty())
            .count();
        let summary = format!(
            "{with_problems} of {} pods are waiting or have failed.",
            rows.len()
        );
        Report {
            is_ok: with_problems == 0,
            summary,
            tables: vec![Table::new("pods", ["pod", "state", "for", "cause"], rows)],
        }
    }

    fn explain(&self, snapshot: &PodSnapshot) -> Report {
        let pod = &snapshot.pod;
        let problem = self.diagnose(snapshot);
        let containers = container_statuses(pod.pod_status()).map(|status| {
            [
                status.name.clone(),
                diagnosis::container_state(status),
                status.ready.to_string(),
                status.restart_count.to_string(),
            ]
        });
        let history = self.recorder.history.events_of(&pod.pod_uid());
        let first = history.first().map(|entry| entry.at).unwrap_or_default();
        let timeline = history.into_iter().map(|entry| {
            [
                format!("+{:.3}s", entry.at.duration_since(first).as_secs_f64()),
                entry.reason,
                entry.message,
            ]
        });
        let no_problem = if pod.is_terminal() {
            "it has succeeded"
        } else {
            "it is ready"
        };
        Report {
            is_ok: problem.is_none(),
            summary: format!(
                "{}: {}",
                pod.full_name(),
                problem.as_deref().unwrap_or(no_problem)
            ),
            tables: vec![
                Table::new(
                    "containers",
                    ["container", "state", "ready", "restarts"],
                    containers,
                ),
                Table::new("timeline", ["at", "step", "detail"], timeline),
            ],
        }
    }
}

fn format_interval(from: Timestamp, to: Timestamp) -> String {
    GoDuration(Duration::from_secs(
        to.duration_since(from).as_secs().max(0).unsigned_abs(),
    ))
    .to_string()
}
