//! Running as a systemd service: readiness, the watchdog, limits and stop signals. All of it works without systemd too.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Interval, MissedTickBehavior};

/// Notifying this often within `WatchdogSec` lets one notification be late.
const NOTIFICATIONS_PER_WATCHDOG_TIMEOUT: u32 = 3;

pub fn notify_ready() {
    notify(NotifyState::Ready);
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// systemd's watchdog, which restarts a daemon that stops feeding it. [`crate::Tasks::supervise`] does the feeding.
pub struct Watchdog(Option<Interval>);

impl Watchdog {
    pub fn from_environment() -> Self {
        Self(sd_notify::watchdog_enabled().map(|timeout| {
            let mut interval = tokio::time::interval(timeout / NOTIFICATIONS_PER_WATCHDOG_TIMEOUT);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            interval
        }))
    }

    /// Feeds the watchdog when it is next due. Cancel-safe.
    pub(crate) async fn feed(&mut self) {
        let Some(interval) = &mut self.0 else {
            return std::future::pending().await;
        };
        interval.tick().await;
        notify(NotifyState::Watchdog);
    }
}

/// The limit on open files could not be set to what was wanted.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct OpenFilesError {
    /// The limit that is in force instead.
    pub limit: u64,
    pub cause: std::io::Error,
}

/// Sets the limit on open files, or else raises it to the hard limit: systemd's default is only 1,024.
pub fn limit_open_files(wanted: u64) -> Result<(), OpenFilesError> {
    let set = |limit| {
        let limits = Rlimit {
            current: Some(limit),
            maximum: Some(limit),
        };
        setrlimit(Resource::Nofile, limits)
    };
    set(wanted).map_err(|error| {
        let hard_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        // If this fails too, the error still reports the limit that is in force.
        set(hard_limit).ok();
        OpenFilesError {
            limit: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            cause: error.into(),
        }
    })
}

/// Resolves on SIGTERM or SIGINT.
pub async fn stop_requested() -> std::io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(NotifyState::Stopping);
    Ok(())
}
