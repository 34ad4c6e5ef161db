//! Stops one container: its hook, its turn, the signal and the kill, all within one deadline that can move forward.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Container;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Worker;
use crate::clock::Clock;
use crate::pod::state::StopTerms;
use crate::runtime::Instance;

/// What a container gets between the signal and the kill, however little is left of its grace period.
const SHORTEST_GRACE: Duration = Duration::from_secs(2);

impl Worker {
    /// `container` is None if its hook is not to be run. Whether the stop worked shows in the runtime.
    pub(in crate::pod) async fn stop(
        &self,
        run: &Instance,
        container: Option<Arc<Container>>,
        message: String,
        terms: watch::Receiver<StopTerms>,
    ) {
        self.normal(&run.name, "Killing", message);
        let clock = &self.context.clock;
        let hook_and_turn = async {
            if let Some(container) = &container
                && let Some(hook) = container
                    .lifecycle
                    .as_ref()
                    .and_then(|lifecycle| lifecycle.pre_stop.as_ref())
            {
                self.run_hook(container, &run.id, "PreStop", hook).await;
            }
            terms.clone().wait_for(|terms| terms.may_signal).await.ok();
        };
        // Upstream lets a hook run for a second even when there is no grace at all.
        tokio::select! {
            biased;
            () = deadline(clock, terms.clone(), Duration::from_secs(1)) => {}
            () = hook_and_turn => {}
        }

        let runtime = &self.context.runtime;
        let grace = clock.until(terms.borrow().deadline).max(SHORTEST_GRACE);
        let kill = async {
            deadline(clock, terms, SHORTEST_GRACE).await;
            runtime.stop_container(&run.id, Duration::ZERO).await
        };
        let outcome = tokio::select! {
            outcome = runtime.stop_container(&run.id, grace) => outcome,
            outcome = kill => outcome,
        };
        if let Err(error) = outcome {
            self.context.recorder.warning(
                &self.pod,
                "FailedKillPod",
                format!("error killing pod: failed to stop {}: {error}", run.name),
            );
        }
    }
}

/// Resolves at the terms' deadline, wherever that has moved to, but not before `at_least` has passed.
async fn deadline(clock: &Clock, mut terms: watch::Receiver<StopTerms>, at_least: Duration) {
    let earliest = Instant::now() + at_least;
    loop {
        let StopTerms {
            deadline,
            is_urgent,
            may_signal: _,
        } = *terms.borrow_and_update();
        if is_urgent {
            return;
        }
        let left = clock
            .until(deadline)
            .max(earliest.saturating_duration_since(Instant::now()));
        tokio::select! {
            () = tokio::time::sleep(left) => return,
            Ok(()) = terms.changed() => {}
        }
    }
}
