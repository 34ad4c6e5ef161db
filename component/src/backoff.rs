//! Exponentially growing delays between retries.

use std::time::Duration;

/// Each delay is shortened at random by up to this fraction.
const MAX_JITTER: f64 = 0.25;

/// Doubles from an initial delay up to a maximum, with jitter so that many nodes do not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    initial: Duration,
    max: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(initial: Duration, max: Duration) -> Self {
        Self {
            initial,
            max,
            next: initial,
        }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(1.0 - MAX_JITTER * fastrand::f64());
        self.next = (self.next * 2).min(self.max);
        delay
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.initial;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_the_maximum_and_resets() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        for step in [1.0, 2.0, 4.0, 5.0, 5.0] {
            let delay = backoff.next_delay().as_secs_f64();
            assert!(
                (step * 0.75..=step).contains(&delay),
                "{delay} is not near {step}"
            );
        }
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_secs(1));
    }
}
