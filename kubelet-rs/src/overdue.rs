//! Keeps work that has no time limit from waiting unseen.

use std::convert::Infallible;
use std::time::Duration;

use component::GoDuration;

const FIRST_REMINDER: Duration = Duration::from_secs(30);
const REMINDER_PERIOD: Duration = Duration::from_secs(120);

/// Runs `work` to its end. While that is overdue, `remind` is called now and then with the time that it has taken.
pub(crate) async fn with_reminders<F: Future>(work: F, remind: impl Fn(GoDuration)) -> F::Output {
    tokio::select! {
        biased;
        outcome = work => outcome,
        never = keep_reminding(remind) => match never {},
    }
}

async fn keep_reminding(remind: impl Fn(GoDuration)) -> Infallible {
    let (mut pause, mut total) = (FIRST_REMINDER, Duration::ZERO);
    loop {
        tokio::time::sleep(pause).await;
        total += pause;
        remind(GoDuration(total));
        pause = REMINDER_PERIOD;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn reminders_come_after_half_a_minute_and_then_every_two() {
        let times = std::cell::RefCell::new(Vec::new());
        let work = tokio::time::sleep(Duration::from_secs(300));
        with_reminders(work, |time| times.borrow_mut().push(time.to_string())).await;
        assert_eq!(*times.borrow(), ["30s", "2m30s", "4m30s"]);
    }
}
