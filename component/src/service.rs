//! Living under systemd: readiness, the watchdog, limits and stop signals. All of it is harmless elsewhere.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Interval, MissedTickBehavior};

pub fn notify_ready() {
    notify(NotifyState::Ready);
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// systemd restarts a daemon that stops feeding it. [`crate::Tasks::supervise`] does the feeding.
pub struct Watchdog(Option<Interval>);

impl Watchdog {
    pub fn from_environment() -> Self {
        Self(sd_notify::watchdog_enabled().map(|limit| {
            let mut interval = tokio::time::interval(limit / 3);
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

/// Sets the limit on open files, or else raises it as far as is allowed: systemd's default is only 1,024.
/// An error comes with the limit that holds.
pub fn limit_open_files(wanted: u64) -> Result<(), (u64, std::io::Error)> {
    let set = |limit| {
        let (current, maximum) = (Some(limit), Some(limit));
        setrlimit(Resource::Nofile, Rlimit { current, maximum })
    };
    set(wanted).map_err(|error| {
        let hard_limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        set(hard_limit).ok();
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        (limit, error.into())
    })
}

/// Resolves on SIGTERM or SIGINT.
pub async fn stop_requested() -> std::io::Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(NotifyState::Stopping);
    Ok(())
}
