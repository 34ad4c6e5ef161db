//! A runtime's record of one pod, which also remembers what has been removed from it.

use std::sync::Arc;

use jiff::Timestamp;

use crate::runtime::cri::ContainerState;
use crate::runtime::{Instance, Observed, Sandbox};

#[derive(Debug, Default)]
pub(super) struct World {
    /// Oldest first.
    pub(super) sandboxes: Vec<Sandbox>,
    pub(super) runs: Vec<Instance>,
    pub(super) removed: Vec<String>,
}

impl World {
    pub(super) fn observed(&self) -> Observed {
        let is_present = |id| !self.removed.contains(id);
        Observed {
            sandboxes: self
                .sandboxes
                .iter()
                .rev()
                .filter(|sandbox| is_present(&sandbox.id))
                .cloned()
                .collect(),
            instances: self
                .runs
                .iter()
                .rev()
                .filter(|run| is_present(&run.id))
                .cloned()
                .map(Arc::new)
                .collect(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running().is_empty() && self.sandboxes.iter().all(|sandbox| !sandbox.ready)
    }

    pub(super) fn running(&self) -> Vec<Instance> {
        self.runs
            .iter()
            .filter(|run| run.is_running())
            .cloned()
            .collect()
    }

    /// The runs of a container that were really started.
    pub(super) fn history<'a>(
        &'a self,
        name: &'a str,
    ) -> impl DoubleEndedIterator<Item = &'a Instance> {
        self.runs
            .iter()
            .filter(move |run| run.name == name && run.state != ContainerState::ContainerCreated)
    }

    pub(super) fn add_sandbox(&mut self, now: Timestamp) {
        let attempt = self.sandboxes.len() as u32;
        let ips = vec![[10, 0, 0, attempt as u8].into()];
        self.sandboxes.push(Sandbox {
            id: format!("sandbox{attempt}"),
            attempt,
            ready: true,
            created_at: now,
            ips,
            handler: String::new(),
        });
    }

    pub(super) fn add_run(&mut self, run: Instance) -> String {
        let id = format!("run{}", self.runs.len());
        self.runs.push(Instance {
            id: id.clone(),
            ..run
        });
        id
    }

    pub(super) fn exit(&mut self, id: &str, exit_code: i32, now: Timestamp) {
        if let Some(run) = self
            .runs
            .iter_mut()
            .find(|run| run.id == id && run.is_running())
        {
            (run.state, run.exit_code, run.finished_at) =
                (ContainerState::ContainerExited, exit_code, now);
        }
    }

    pub(super) fn stop_sandbox(&mut self, id: &str) {
        self.sandboxes
            .iter_mut()
            .filter(|sandbox| sandbox.id == id)
            .for_each(|sandbox| sandbox.ready = false);
    }
}
