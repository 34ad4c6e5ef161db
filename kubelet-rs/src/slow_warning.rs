//! Periodic warnings about slow work that has no timeout, so that it does not hang unnoticed.

use std::convert::Infallible;
use std::time::Duration;

use component::GoDuration;

const FIRST_REMINDER_DELAY: Duration = Duration::from_secs(30);
const REMINDER_INTERVAL: Duration = Duration::from_secs(120);

/// Runs `work` to its end. If it is slow, `remind` is called periodically with the elapsed time.
pub(crate) async fn warn_while_slow<F: Future>(work: F, remind: impl Fn(GoDuration)) -> F::Output {
    tokio::select! {
        biased;
        outcome = work => outcome,
        never = keep_reminding(remind) => match never {},
    }
}

async fn keep_reminding(remind: impl Fn(GoDuration)) -> Infallible {
    let mut delay = FIRST_REMINDER_DELAY;
    let mut elapsed = Duration::ZERO;
    loop {
        tokio::time::sleep(delay).await;
        elapsed += delay;
        remind(GoDuration(elapsed));
        delay = REMINDER_INTERVAL;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn reminders_come_after_thirty_seconds_and_then_every_two_minutes() {
        let times = std::cell::RefCell::new(Vec::new());
        let work = tokio::time::sleep(Duration::from_secs(300));
        warn_while_slow(work, |time| times.borrow_mut().push(time.to_string())).await;
        assert_eq!(*times.borrow(), ["30s", "2m30s", "4m30s"]);
    }
}
