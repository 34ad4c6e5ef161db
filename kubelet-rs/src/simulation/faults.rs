//! What goes wrong with calls to the runtime, on request, and the record of those calls.

use std::time::Duration;

use jiff::Timestamp;
use tonic::Status;

use super::world::SharedWorld;

/// The daemon reads again within this time after a read has failed.
const READ_RETRY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    /// The calls about the runtime itself.
    Status,
    List,
    RunSandbox,
    StopSandbox,
    RemoveSandbox,
    Pull,
    Create,
    Start,
    Stop,
    Remove,
    Resize,
    Exec,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Fails,
    /// The call takes effect, and yet fails.
    FailsAfterEffect,
    /// The call takes effect after so many seconds, unless its caller has gone by then.
    IsSlow(u64),
    /// The call takes effect at once, and is answered after so many seconds.
    AnswersLate(u64),
    Hangs,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Call {
    pub(super) at: Timestamp,
    pub(super) operation: Operation,
    /// The name of its pod, container or image, or the last word of its command.
    pub(super) subject: String,
}

#[derive(Default)]
pub(super) struct Faults {
    /// Each is for the next call of its operation.
    pub(super) pending: Vec<(Operation, Fault)>,
    /// Each is for every call of its operation.
    pub(super) lasting: Vec<(Operation, Fault)>,
    /// What every call but a listing takes before its effect, and again after it.
    pub(super) latency: Duration,
    /// Every call but those that only read.
    pub(super) calls: Vec<Call>,
    /// Until then a fault may keep news from the daemon.
    pub(super) blind_until: Timestamp,
}

impl SharedWorld {
    /// Makes a call, with whatever fault is pending for it.
    pub(super) async fn serve<T>(
        &self,
        operation: Operation,
        subject: String,
        effect: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let (fault, latency) = self.receive(operation, subject);
        pause(latency).await;
        match fault {
            Some(Fault::Fails) => return Err(Status::unknown("injected")),
            Some(Fault::IsSlow(seconds)) => pause(Duration::from_secs(seconds)).await,
            Some(Fault::Hangs) => std::future::pending().await,
            _ => {}
        }
        let outcome = effect.await;
        pause(latency).await;
        match fault {
            Some(Fault::FailsAfterEffect) => return Err(Status::unknown("injected")),
            Some(Fault::AnswersLate(seconds)) => pause(Duration::from_secs(seconds)).await,
            _ => {}
        }
        outcome
    }

    fn receive(&self, operation: Operation, subject: String) -> (Option<Fault>, Duration) {
        let mut world = self.lock();
        let at = world.clock.now();
        let faults = &mut world.faults;
        let index = faults
            .pending
            .iter()
            .position(|(pending, _)| *pending == operation);
        let lasting = faults
            .lasting
            .iter()
            .find(|(failing, _)| *failing == operation);
        let lasting = lasting.map(|(_, fault)| *fault);
        let fault = index
            .map(|index| faults.pending.remove(index).1)
            .or(lasting);
        if ![Operation::Status, Operation::List].contains(&operation) {
            faults.calls.push(Call {
                at,
                operation,
                subject,
            });
            return (fault, faults.latency);
        }
        if fault.is_some() {
            faults.blind_until = faults.blind_until.max(at + READ_RETRY);
        }
        (fault, Duration::ZERO)
    }
}

async fn pause(duration: Duration) {
    if !duration.is_zero() {
        tokio::time::sleep(duration).await;
    }
}
