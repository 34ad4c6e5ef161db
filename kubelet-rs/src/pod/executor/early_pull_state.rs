//! What has become of a pod's early pulls. They record no events, so a container's start does that.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// By image.
#[derive(Clone, Default)]
pub(in crate::pod) struct EarlyPulls(Arc<Mutex<HashMap<String, EarlyPull>>>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum EarlyPull {
    InProgress {
        since: Instant,
    },
    Succeeded(Duration),
    Failed,
    /// A start has asked for the image, and answers for it from then on.
    Claimed,
}

impl EarlyPull {
    /// For an image that is there now. The runtime shows it a moment before the pull's answer arrives.
    pub(super) fn pull_time(self) -> Option<Duration> {
        match self {
            Self::InProgress { since } => Some(since.elapsed()),
            Self::Succeeded(duration) => Some(duration),
            Self::Failed | Self::Claimed => None,
        }
    }
}

impl EarlyPulls {
    /// Returns what was known before.
    pub(super) fn claim(&self, image: &str) -> Option<EarlyPull> {
        self.lock().insert(image.to_owned(), EarlyPull::Claimed)
    }

    /// Returns false, and records nothing, once the image is claimed.
    pub(super) fn record(&self, image: &str, progress: EarlyPull) -> bool {
        let mut pulls = self.lock();
        let known = pulls.entry(image.to_owned()).or_insert(progress);
        let is_open = *known != EarlyPull::Claimed;
        if is_open {
            *known = progress;
        }
        is_open
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, EarlyPull>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
