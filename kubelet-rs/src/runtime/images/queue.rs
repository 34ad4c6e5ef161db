//! Decides which pulls run, when there are more than the limit on parallel pulls.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::watch;
use tokio::time::Instant;

/// The more urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// A container cannot start until it ends.
    Needed,
    /// `position` is that of the image in its pod.
    Early { since: Instant, position: usize },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ticket(u64);

/// The first `limit` pulls run. A needed pull is never overtaken, and an early one stops when it is.
pub(super) struct PullQueue {
    limit: usize,
    /// By urgency, and then by arrival.
    order: watch::Sender<Vec<(Urgency, Ticket)>>,
    tickets: AtomicU64,
}

/// A pull is in the queue until this is dropped.
pub(super) struct Place {
    pub(super) ticket: Ticket,
    limit: usize,
    order: watch::Sender<Vec<(Urgency, Ticket)>>,
}

impl PullQueue {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            limit,
            order: watch::Sender::default(),
            tickets: AtomicU64::default(),
        }
    }

    pub(super) fn enter(&self, urgency: Urgency) -> Place {
        let ticket = Ticket(self.tickets.fetch_add(1, Ordering::Relaxed));
        self.order
            .send_modify(|order| insert(order, urgency, ticket));
        Place {
            ticket,
            limit: self.limit,
            order: self.order.clone(),
        }
    }

    /// For a pull that another pod has joined. Nothing changes unless that pod's need is more urgent.
    pub(super) fn raise(&self, ticket: Ticket, urgency: Urgency) {
        self.order.send_modify(|order| {
            let is_behind = |entry: &(Urgency, Ticket)| entry.1 == ticket && entry.0 > urgency;
            if let Some(index) = order.iter().position(is_behind) {
                order.remove(index);
                insert(order, urgency, ticket);
            }
        });
    }
}

fn insert(order: &mut Vec<(Urgency, Ticket)>, urgency: Urgency, ticket: Ticket) {
    let index = order.partition_point(|(other, _)| *other <= urgency);
    order.insert(index, (urgency, ticket));
}

impl Place {
    /// Runs `attempt` in the pull's turn. If the pull is overtaken, it is cancelled, and runs again in its next turn.
    /// The runtime keeps what it has downloaded.
    pub(super) async fn run<F: Future>(&self, attempt: impl Fn() -> F) -> F::Output {
        loop {
            self.until_turn_is(true).await;
            tokio::select! {
                biased;
                outcome = attempt() => return outcome,
                () = self.until_turn_is(false) => {}
            }
        }
    }

    pub(super) async fn until_needed(&self) {
        let entry = (Urgency::Needed, self.ticket);
        let mut order = self.order.subscribe();
        order.wait_for(|order| order.contains(&entry)).await.ok();
    }

    async fn until_turn_is(&self, wanted: bool) {
        let has_turn = |order: &Vec<(Urgency, Ticket)>| {
            let mut running = order.iter().take(self.limit);
            running.any(|(_, ticket)| *ticket == self.ticket)
        };
        let mut order = self.order.subscribe();
        order.wait_for(|order| has_turn(order) == wanted).await.ok();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.order
            .send_modify(|order| order.retain(|(_, ticket)| *ticket != self.ticket));
    }
}
