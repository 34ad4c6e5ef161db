//! Applies the injected faults to calls to the fake runtime.

use std::time::Duration;

use tonic::Status;

use super::faults::{Call, Fault, Operation};
use super::world::SharedWorld;

/// The kubelet retries a failed read of the runtime within this time.
const MAX_READ_RETRY_DELAY: Duration = Duration::from_secs(3);

impl SharedWorld {
    /// Runs a call's effect, with the fault that is injected for it, if any.
    pub(super) async fn serve<T>(
        &self,
        operation: Operation,
        subject: String,
        effect: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let (fault, latency) = self.begin_call(operation, subject);
        sleep_unless_zero(latency).await;
        match fault {
            Some(Fault::Fails) => return Err(Status::unknown("injected")),
            Some(Fault::IsSlow(seconds)) => sleep_unless_zero(Duration::from_secs(seconds)).await,
            Some(Fault::Hangs) => std::future::pending().await,
            _ => {}
        }
        let outcome = effect.await;
        sleep_unless_zero(latency).await;
        match fault {
            Some(Fault::FailsAfterEffect) => return Err(Status::unknown("injected")),
            Some(Fault::AnswersLate(seconds)) => {
                sleep_unless_zero(Duration::from_secs(seconds)).await
            }
            _ => {}
        }
        outcome
    }

    /// Records the call, and returns its fault and its latency.
    fn begin_call(&self, operation: Operation, subject: String) -> (Option<Fault>, Duration) {
        let mut world = self.lock();
        let at = world.clock.now();
        let faults = &mut world.faults;
        let index = faults
            .pending
            .iter()
            .position(|(pending, _)| *pending == operation);
        let persistent = faults
            .persistent
            .iter()
            .find(|(failing, _)| *failing == operation);
        let persistent = persistent.map(|(_, fault)| *fault);
        let fault = index
            .map(|index| faults.pending.remove(index).1)
            .or(persistent);
        if ![Operation::Status, Operation::List].contains(&operation) {
            faults.calls.push(Call {
                at,
                operation,
                subject,
            });
            return (fault, faults.latency);
        }
        if fault.is_some() {
            faults.may_be_stale_until = faults.may_be_stale_until.max(at + MAX_READ_RETRY_DELAY);
        }
        (fault, Duration::ZERO)
    }
}

async fn sleep_unless_zero(duration: Duration) {
    if !duration.is_zero() {
        tokio::time::sleep(duration).await;
    }
}
