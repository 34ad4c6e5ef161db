//! Living under systemd: readiness, the watchdog and stop signals. All of it is harmless elsewhere.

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

/// Await [`Watchdog::feed`] in a daemon's main loop, so that systemd restarts the daemon if that loop sticks.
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
    pub async fn feed(&mut self) {
        let Some(interval) = &mut self.0 else {
            return std::future::pending().await;
        };
        interval.tick().await;
        notify(NotifyState::Watchdog);
    }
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
