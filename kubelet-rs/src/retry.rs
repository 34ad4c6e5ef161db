//! Retries with a back-off, and limits how often a failure is reported.

use std::fmt::Display;
use std::time::Duration;

use component::Backoff;
use tokio::time::Instant;

/// The first delay is short, because the node authorizer refuses a new pod's requests for only a few milliseconds.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(10));
/// Failures that end sooner than this are not reported.
const REPORT_GRACE_PERIOD: Duration = Duration::from_millis(500);
/// How often an unchanged failure is reported again.
const REPORT_INTERVAL: Duration = Duration::from_secs(120);

pub(crate) struct Retry {
    started: Instant,
    backoff: Backoff,
    last_report: Option<(String, Instant)>,
}

impl Retry {
    /// Call this just before the first attempt, since the grace period starts now.
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            backoff: BACKOFF,
            last_report: None,
        }
    }

    /// Returns `None` during the grace period, and if the same message was reported recently.
    pub(crate) fn message_to_report(&mut self, error: &impl Display) -> Option<String> {
        let message = error.to_string();
        let is_repeated = self
            .last_report
            .as_ref()
            .is_some_and(|(last, at)| *last == message && at.elapsed() < REPORT_INTERVAL);
        if is_repeated || self.started.elapsed() < REPORT_GRACE_PERIOD {
            return None;
        }
        self.last_report = Some((message.clone(), Instant::now()));
        Some(message)
    }

    pub(crate) async fn back_off(&mut self) {
        self.backoff.wait().await;
    }
}

/// Retries `attempt` until it succeeds, and passes the failures that are worth reporting to `report`.
pub(crate) async fn until_ok<T, E, F>(mut attempt: impl FnMut() -> F, report: impl Fn(String)) -> T
where
    E: Display,
    F: Future<Output = Result<T, E>>,
{
    let mut retry = Retry::new();
    loop {
        match attempt().await {
            Ok(result) => return result,
            Err(error) => {
                if let Some(message) = retry.message_to_report(&error) {
                    report(message);
                }
            }
        }
        retry.back_off().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_lasting_failure_is_reported_every_two_minutes() {
        let mut retry = Retry::new();
        let start = Instant::now();
        let mut reports = Vec::new();
        while start.elapsed() < Duration::from_secs(300) {
            reports.extend(
                retry
                    .message_to_report(&"failure")
                    .map(|_| start.elapsed().as_secs()),
            );
            retry.back_off().await;
        }
        assert!(
            matches!(reports[..], [0..=1, 120..=131, 240..=262]),
            "{reports:?}"
        );
    }
}
