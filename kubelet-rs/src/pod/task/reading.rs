//! Reads what the runtime has of the pod. A runtime that hangs must neither silence the pod nor hide it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use component::Backoff;
use k8s_openapi::api::core::v1::Pod;
use tokio::time::{sleep, timeout};

use super::Task;
use crate::pod::Context;
use crate::pod::waiting::{Announcement, Wait};
use crate::runtime::{Error, Observed};
use crate::spec::PodExt;

pub(super) const READ_RETRIES: Backoff =
    Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
/// A status is better worked out from a fresh reading, so news waits this long for one.
const USUAL_READ_TIME: Duration = Duration::from_secs(1);
const ANNOUNCEMENT_DELAY: Duration = Duration::from_secs(10);

/// Tries until it succeeds.
pub(super) async fn first(context: &Arc<Context>, pod: &Arc<Pod>) -> Observed {
    let read = async {
        let (mut backoff, nothing) = (READ_RETRIES, Observed::default());
        loop {
            match context.runtime.observe(pod.pod_uid(), &nothing).await {
                Ok(observed) => return observed,
                Err(_) => backoff.wait().await,
            }
        }
    };
    // A pod that has been taken up before keeps the status that it has.
    let is_new = pod.spec.is_some() && pod.pod_status().start_time.is_none();
    tokio::select! {
        biased;
        observed = read => observed,
        never = announce_wait(context, pod), if is_new => match never {},
    }
}

async fn announce_wait(context: &Arc<Context>, pod: &Arc<Pod>) -> Infallible {
    sleep(ANNOUNCEMENT_DELAY).await;
    let mut announcement = Announcement::new(context.clone(), pod);
    announcement.tell(pod, Wait::for_runtime());
    std::future::pending().await
}

impl Task {
    /// Probes and changes to the pod are published meanwhile. The ends of actions wait, since this reading may be
    /// older than their effects.
    pub(super) async fn read_runtime(&mut self) -> Result<Observed, Error> {
        let context = self.context.clone();
        let (pod, before) = (self.state.pod.clone(), self.state.observed.clone());
        let mut reading = pin!(context.runtime.observe(pod.pod_uid(), &before));
        if let Ok(outcome) = timeout(USUAL_READ_TIME, &mut reading).await {
            return outcome;
        }
        loop {
            tokio::select! {
                biased;
                outcome = &mut reading => return outcome,
                Some(finding) = self.activities.finding() => {
                    self.activities.apply(finding, &mut self.state, context.clock.now());
                }
                Ok(()) = self.ties.assignment.changed() => self.follow_assignment(),
            }
            let worker = self.publish(context.clock.now());
            self.activities.follow(&self.state, &worker);
        }
    }
}
