//! Growing pauses between retries.

use std::time::Duration;

/// Doubles from a first pause to a longest one, with jitter so that many nodes do not retry in step.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            next: first,
        }
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.75 + fastrand::f64() / 4.0);
        self.next = (self.next * 2).min(self.longest);
        pause
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_the_longest_pause_and_resets() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        for step in [1.0, 2.0, 4.0, 5.0, 5.0] {
            let pause = backoff.next_pause().as_secs_f64();
            assert!(
                (step * 0.75..=step).contains(&pause),
                "{pause} is not near {step}"
            );
        }
        backoff.reset();
        assert!(backoff.next_pause() <= Duration::from_secs(1));
    }
}
