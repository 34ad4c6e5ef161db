//! Stops one container: runs its `preStop` hook, signals it, and kills it at the end of the grace period. The grace
//! period can be shortened meanwhile.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Container;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Executor;
use super::hook::Hook;
use crate::clock::Clock;
use crate::pod::action::StopOptions;
use crate::runtime::ContainerInstance;
use crate::spec::api_values::EventReason;

/// A container gets at least this long between the signal and the kill, however little of its grace period is left.
const MIN_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// Upstream lets a `preStop` hook run this long even with a grace period of zero.
const MIN_HOOK_TIMEOUT: Duration = Duration::from_secs(1);

impl Executor {
    /// Skips the `preStop` hook if `spec_for_hook` is `None`. The next read of the runtime shows if the stop worked.
    pub(in crate::pod) async fn stop_container(
        &self,
        instance: &ContainerInstance,
        spec_for_hook: Option<Arc<Container>>,
        message: String,
        options: watch::Receiver<StopOptions>,
    ) {
        self.container_event(&instance.name, EventReason::Killing, message);
        let clock = &self.context.clock;
        let hook = async {
            if let Some(spec) = &spec_for_hook {
                self.run_hook(Hook::PreStop, spec, &instance.id).await;
            }
        };
        let mut hook = pin!(hook.fuse());
        let ready_for_signal = async {
            hook.as_mut().await;
            options
                .clone()
                .wait_for(|options| options.dependents_have_exited)
                .await
                .ok();
        };
        tokio::select! {
            biased;
            () = until_deadline(clock, options.clone(), MIN_HOOK_TIMEOUT) => {}
            () = ready_for_signal => {}
        }

        let runtime = &self.context.runtime;
        let grace = clock.until(options.borrow().deadline).max(MIN_GRACE_PERIOD);
        let may_run_hook = !options.borrow().kill_immediately;
        // The timeout of a call cannot be changed, so a second call kills the container if the deadline moves.
        let kill = async {
            until_deadline(clock, options, MIN_GRACE_PERIOD).await;
            runtime.stop_container(&instance.id, Duration::ZERO).await
        };
        // A hook that is overdue goes on for as long as its container does.
        let overdue_hook = hook.then(|()| std::future::pending::<Infallible>());
        let outcome = tokio::select! {
            never = overdue_hook, if may_run_hook => match never {},
            outcome = runtime.stop_container(&instance.id, grace) => outcome,
            outcome = kill => outcome,
        };
        if let Err(error) = outcome {
            let name = &instance.name;
            let message = format!("error killing pod: failed to stop {name}: {error}");
            self.pod_warning(EventReason::FailedKillPod, message);
        }
    }
}

/// Waits for the current deadline of `options`, but no less than `at_least`. A hard eviction ends the wait at once.
async fn until_deadline(
    clock: &Clock,
    mut options: watch::Receiver<StopOptions>,
    at_least: Duration,
) {
    let earliest = Instant::now() + at_least;
    loop {
        let current = *options.borrow_and_update();
        if current.kill_immediately {
            return;
        }
        let remaining = clock
            .until(current.deadline)
            .max(earliest.saturating_duration_since(Instant::now()));
        tokio::select! {
            () = tokio::time::sleep(remaining) => return,
            Ok(()) = options.changed() => {}
        }
    }
}
