//! Waits for a time of day, at which a credential is to be renewed.

use std::time::Duration;

use jiff::Timestamp;

/// Timers stop while the machine is suspended but credentials still expire, so the wall clock is checked this often.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// Never resolves for `None`. Cancel-safe.
pub(super) async fn sleep_until(time: Option<Timestamp>) {
    let Some(time) = time else {
        return std::future::pending().await;
    };
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        tokio::time::sleep(left.min(CLOCK_CHECK_INTERVAL)).await;
    }
}
