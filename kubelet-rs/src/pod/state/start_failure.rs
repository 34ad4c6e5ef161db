//! Why a container could not be started, and when the start is retried.

use jiff::{SignedDuration, Timestamp};

use crate::spec::api_values::WaitingReason;

const INITIAL_PULL_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(10);
const MAX_PULL_RETRY_DELAY: SignedDuration = SignedDuration::from_mins(5);
const INITIAL_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(1);
const MAX_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(10);
/// How long the status shows a failed pull's own reason before it shows `ImagePullBackOff`.
const PULL_ERROR_DISPLAY_PERIOD: SignedDuration = SignedDuration::from_secs(3);

/// A failed start, as the container's `state.waiting` shows it.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::pod) struct StartFailure {
    pub(in crate::pod) reason: WaitingReason,
    pub(in crate::pod) message: String,
    /// The image that could not be pulled: the container's, or that of one of its volumes.
    pub(in crate::pod) image: Option<String>,
}

impl StartFailure {
    pub(in crate::pod) fn new(reason: WaitingReason, message: String) -> Self {
        Self {
            reason,
            message,
            image: None,
        }
    }

    /// As upstream's `evalCRIPullErr`: the runtime can choose the reason by beginning its message with it.
    pub(in crate::pod) fn of_pull(image: &str, message: String) -> Self {
        let named = WaitingReason::PULL_FAILURES
            .into_iter()
            .find(|reason| message.starts_with(reason.as_str()));
        Self {
            reason: named.unwrap_or(WaitingReason::ErrImagePull),
            message,
            image: Some(image.to_owned()),
        }
    }
}

#[derive(Clone, Debug)]
pub(in crate::pod) struct StartBackoff {
    pub(in crate::pod) failure: StartFailure,
    failed_at: Timestamp,
    pub(super) retry_at: Timestamp,
    delay: SignedDuration,
}

impl StartBackoff {
    /// Doubles the previous delay, within the bounds for this kind of failure.
    pub(super) fn after(failure: StartFailure, previous: Option<&Self>, now: Timestamp) -> Self {
        let doubled = previous.map_or(SignedDuration::ZERO, |previous| previous.delay * 2);
        let delay = if failure.reason.is_pull_failure() {
            doubled.clamp(INITIAL_PULL_RETRY_DELAY, MAX_PULL_RETRY_DELAY)
        } else {
            doubled.clamp(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY)
        };
        Self {
            failure,
            failed_at: now,
            retry_at: now + delay,
            delay,
        }
    }

    /// Keeps the previous kubelet's failure in the status until the retry, which is due at once.
    pub(super) fn adopted(failure: StartFailure, now: Timestamp) -> Self {
        Self {
            failure,
            failed_at: now,
            retry_at: now,
            delay: SignedDuration::ZERO,
        }
    }

    /// When the status changes to `ImagePullBackOff`, or `None` if the failure is not a pull's.
    pub(in crate::pod) fn pull_backoff_shown_at(&self) -> Option<Timestamp> {
        self.failure
            .reason
            .is_pull_failure()
            .then(|| self.failed_at + PULL_ERROR_DISPLAY_PERIOD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_pull_takes_its_reason_from_the_runtimes_message() {
        for (message, reason) in [
            (
                "SignatureValidationFailed: unsigned",
                "SignatureValidationFailed",
            ),
            ("not found", "ErrImagePull"),
        ] {
            let failure = StartFailure::of_pull("app", message.to_owned());
            assert_eq!(failure.reason.as_str(), reason);
            assert!(failure.reason.is_pull_failure());
        }
    }
}
