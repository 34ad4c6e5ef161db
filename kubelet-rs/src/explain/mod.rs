//! The daemon's answers to `pods` and `explain`.

mod diagnosis;

use std::time::Duration;

use component::GoDuration;
use component::console::{Answer, Question};
use component::report::{Report, Table};
use jiff::Timestamp;

use crate::events::Recorder;
use crate::registry::{Registry, Snapshot};
use crate::spec::{PodExt, container_statuses};
use crate::volumes::Volumes;

pub(crate) const CONSOLE: &str = "/run/kubelet-rs/console.sock";

#[derive(Clone)]
pub(crate) struct Explainer {
    pub(crate) pods: Registry,
    pub(crate) recorder: Recorder,
    pub(crate) volumes: Volumes,
}

impl Explainer {
    pub(crate) fn answer(&self, Question { topic, subject }: &Question) -> Answer {
        match topic.as_str() {
            "pods" => Ok(self.list()),
            "explain" => {
                let (namespace, name) = subject.split_once('/').unwrap_or(("default", subject));
                let found = self.pods.by_name(namespace, name);
                let snapshot =
                    found.ok_or_else(|| format!("this node has no pod {namespace}/{name}"))?;
                Ok(self.explain(&snapshot))
            }
            _ => component::console::unknown(topic),
        }
    }

    fn trouble(&self, snapshot: &Snapshot) -> Option<String> {
        let uid = snapshot.pod.pod_uid();
        let trouble = diagnosis::trouble(
            snapshot,
            &self.recorder.journal.of(uid),
            self.volumes.waiting_for(uid),
        )?;
        Some(
            match snapshot.next_try.filter(|due| *due > Timestamp::now()) {
                Some(due) => format!(
                    "{trouble}; the next try is in {}",
                    span(Timestamp::now(), due)
                ),
                None => trouble,
            },
        )
    }

    fn list(&self) -> Report {
        let row = |snapshot: &Snapshot| {
            let (pod, trouble) = (&snapshot.pod, self.trouble(snapshot));
            let ready = pod
                .pod_status()
                .conditions
                .iter()
                .flatten()
                .find(|condition| condition.type_ == "Ready");
            let since = ready
                .and_then(|ready| ready.last_transition_time.as_ref())
                .or(pod.pod_status().start_time.as_ref());
            let state = match pod.pod_status().phase.as_deref() {
                _ if pod.metadata.deletion_timestamp.is_some() => "Terminating",
                Some("Running") if trouble.is_none() => "Ready",
                phase => phase.unwrap_or_default(),
            };
            let since = since
                .map(|time| span(time.0, Timestamp::now()))
                .unwrap_or_default();
            [
                pod.full_name(),
                state.to_owned(),
                since,
                trouble.unwrap_or_default(),
            ]
        };
        let mut rows: Vec<_> = self
            .pods
            .all()
            .iter()
            .map(|snapshot| row(snapshot))
            .collect();
        rows.sort();
        let troubled = rows
            .iter()
            .filter(|[.., trouble]| !trouble.is_empty())
            .count();
        let summary = format!(
            "{troubled} of {} pods are waiting or have failed.",
            rows.len()
        );
        Report {
            is_well: troubled == 0,
            summary,
            tables: vec![Table::new("pods", ["pod", "state", "for", "cause"], rows)],
        }
    }

    fn explain(&self, snapshot: &Snapshot) -> Report {
        let (pod, trouble) = (&snapshot.pod, self.trouble(snapshot));
        let containers = container_statuses(pod.pod_status()).map(|status| {
            [
                status.name.clone(),
                diagnosis::container_state(status),
                status.ready.to_string(),
                status.restart_count.to_string(),
            ]
        });
        let journal = self.recorder.journal.of(pod.pod_uid());
        let first = journal.first().map(|entry| entry.at).unwrap_or_default();
        let timeline = journal.into_iter().map(|entry| {
            [
                format!("+{:.3}s", entry.at.duration_since(first).as_secs_f64()),
                entry.reason,
                entry.message,
            ]
        });
        let verdict = if pod.has_finished() {
            "it has succeeded"
        } else {
            "it is ready"
        };
        Report {
            is_well: trouble.is_none(),
            summary: format!(
                "{}: {}",
                pod.full_name(),
                trouble.as_deref().unwrap_or(verdict)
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

fn span(from: Timestamp, to: Timestamp) -> String {
    GoDuration(Duration::from_secs(
        to.duration_since(from).as_secs().max(0).unsigned_abs(),
    ))
    .to_string()
}
