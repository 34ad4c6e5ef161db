//! Whether the rules keep up with the cluster.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

pub(crate) struct Progress {
    /// How long a change may wait before the proxy counts as stuck.
    patience: Duration,
    state: watch::Sender<State>,
    stalled_tasks: watch::Receiver<Vec<&'static str>>,
    node_is_leaving: AtomicBool,
}

#[derive(Default)]
struct State {
    waiting_since: Option<Instant>,
    last_sync: Option<Timestamp>,
}

impl Progress {
    pub fn new(sync_period: Duration, stalled_tasks: watch::Receiver<Vec<&'static str>>) -> Self {
        Self {
            patience: sync_period * 2,
            state: watch::Sender::default(),
            stalled_tasks,
            node_is_leaving: AtomicBool::new(false),
        }
    }

    pub fn work_waits(&self) {
        self.state.send_modify(|state| {
            state.waiting_since = state.waiting_since.or_else(|| Some(Instant::now()))
        });
    }

    pub fn synced(&self) {
        self.state.send_replace(State {
            waiting_since: None,
            last_sync: Some(Timestamp::now()),
        });
    }

    pub fn is_live(&self) -> bool {
        let waiting_since = self.state.borrow().waiting_since;
        waiting_since.is_none_or(|since| since.elapsed() < self.patience)
            && self.stalled_tasks.borrow().is_empty()
    }

    pub fn last_sync(&self) -> Option<Timestamp> {
        self.state.borrow().last_sync
    }

    pub async fn first_sync(&self) {
        // The sender is our own, so it cannot go away.
        drop(
            self.state
                .subscribe()
                .wait_for(|state| state.last_sync.is_some())
                .await,
        );
    }

    pub fn set_node_leaving(&self, leaving: bool) {
        self.node_is_leaving.store(leaving, Ordering::Relaxed);
    }

    pub fn node_is_eligible(&self) -> bool {
        !self.node_is_leaving.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn is_stuck_once_the_oldest_change_has_waited_two_periods() {
        let progress = Progress::new(Duration::from_secs(30), watch::channel(Vec::new()).1);
        tokio::time::advance(Duration::from_secs(600)).await;
        progress.work_waits();
        tokio::time::advance(Duration::from_secs(59)).await;
        progress.work_waits();
        assert!(progress.is_live());
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(!progress.is_live());
        progress.synced();
        assert!(progress.is_live());
    }
}
