//! Why a container could not be started, and when it is tried again.

use jiff::{SignedDuration, Timestamp};

const PULL_FAILURES: [&str; 3] = [
    "ErrImagePull",
    "RegistryUnavailable",
    "SignatureValidationFailed",
];

/// Why a start failed, as the reason and message of a waiting container.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::pod) struct Obstacle {
    pub(in crate::pod) reason: &'static str,
    pub(in crate::pod) message: String,
}

impl Obstacle {
    /// As upstream's `evalCRIPullErr`: a runtime can give two causes a reason of their own.
    pub(in crate::pod) fn of_pull(message: String) -> Self {
        let named = PULL_FAILURES
            .into_iter()
            .find(|reason| message.starts_with(reason));
        Self {
            reason: named.unwrap_or("ErrImagePull"),
            message,
        }
    }

    pub(in crate::pod) fn is_failed_pull(&self) -> bool {
        PULL_FAILURES.contains(&self.reason)
    }
}

#[derive(Clone, Debug)]
pub(in crate::pod) struct Blocked {
    pub(in crate::pod) obstacle: Obstacle,
    pub(in crate::pod) since: Timestamp,
    pub(in crate::pod) retry_at: Timestamp,
    pub(super) pause: SignedDuration,
}

impl Blocked {
    /// A failed pull shows its error for a moment, and then that it is backing off.
    pub(in crate::pod) fn shows_back_off_from(&self) -> Option<Timestamp> {
        self.obstacle
            .is_failed_pull()
            .then(|| self.since + SignedDuration::from_secs(3))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_that_the_runtime_has_a_reason_for_has_that_reason_and_backs_off() {
        for (message, reason) in [
            (
                "SignatureValidationFailed: unsigned",
                "SignatureValidationFailed",
            ),
            ("not found", "ErrImagePull"),
        ] {
            let obstacle = Obstacle::of_pull(message.to_owned());
            assert_eq!((obstacle.reason, obstacle.is_failed_pull()), (reason, true));
        }
    }
}
