//! When to try again, and when a failure is worth an event.

use std::time::Duration;

use component::Backoff;
use tokio::time::Instant;

use super::Error;

/// The node authorizer refuses a new pod's first requests for a few milliseconds.
const PAUSES: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(10));
/// Failures that pass sooner than this are not reported.
const GRACE: Duration = Duration::from_millis(500);
const REMINDER: Duration = Duration::from_secs(120);

pub(super) struct Retry {
    started: Instant,
    pauses: Backoff,
    reported: Option<(String, Instant)>,
}

impl Retry {
    /// To be made just before the first attempt.
    pub(super) fn new() -> Self {
        Self {
            started: Instant::now(),
            pauses: PAUSES,
            reported: None,
        }
    }

    /// The message to report, unless it is too early for one or the same was reported a short while ago.
    pub(super) fn news(&mut self, error: &Error) -> Option<String> {
        let message = error.to_string();
        let is_known = self
            .reported
            .as_ref()
            .is_some_and(|(last, at)| *last == message && at.elapsed() < REMINDER);
        if is_known || self.started.elapsed() < GRACE {
            return None;
        }
        self.reported = Some((message.clone(), Instant::now()));
        Some(message)
    }

    pub(super) async fn pause(&mut self) {
        self.pauses.wait().await;
    }
}

/// Tries until it succeeds.
pub(super) async fn persist<T, F>(mut attempt: impl FnMut() -> F, report: impl Fn(String)) -> T
where
    F: Future<Output = Result<T, Error>>,
{
    let mut retry = Retry::new();
    loop {
        match attempt().await {
            Ok(result) => return result,
            Err(error) => retry.news(&error).map(&report),
        };
        retry.pause().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_lasting_failure_is_reported_seldom() {
        let (mut retry, start, mut reports) = (Retry::new(), Instant::now(), Vec::new());
        while start.elapsed() < Duration::from_secs(300) {
            reports.extend(
                retry
                    .news(&Error::Stopped)
                    .map(|_| start.elapsed().as_secs()),
            );
            retry.pause().await;
        }
        assert!(
            matches!(reports[..], [0..=1, 120..=131, 240..=262]),
            "{reports:?}"
        );
    }
}
