//! CPU use per second. With no background scan, it is measured between one request and an earlier one.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;

use super::reading::Reading;

/// Several periods of a CPU limit, so that throttling evens out.
pub(super) const SHORTEST_SPAN: Duration = Duration::from_millis(500);
const USUAL_SPAN: Duration = Duration::from_secs(10);
const LONGEST_SPAN: Duration = Duration::from_secs(120);

/// By cgroup.
#[derive(Clone, Default)]
pub(super) struct Rates(HashMap<String, Baseline>);

#[derive(Clone, Copy)]
struct Baseline {
    time: Timestamp,
    used: Duration,
    nanocores: Option<u64>,
}

impl Rates {
    /// Forgets the cgroups that are not among the readings.
    pub(super) fn update<'a>(&mut self, readings: impl Iterator<Item = &'a Reading>) {
        self.0 = readings
            .map(|reading| (reading.path.clone(), self.advanced(reading)))
            .collect();
    }

    pub(super) fn nanocores(&self, reading: &Reading) -> Option<u64> {
        self.0.get(&reading.path)?.nanocores
    }

    fn advanced(&self, reading: &Reading) -> Baseline {
        let fresh = Baseline {
            time: reading.time,
            used: reading.cpu.total,
            nanocores: None,
        };
        let Some(&before) = self.0.get(&reading.path) else {
            return fresh;
        };
        let span = before.time.duration_until(reading.time).unsigned_abs();
        match reading.cpu.total.checked_sub(before.used) {
            _ if span < SHORTEST_SPAN => before,
            Some(used) if span <= LONGEST_SPAN => {
                let nanocores = Some((used.div_duration_f64(span) * 1e9) as u64);
                Baseline {
                    nanocores,
                    ..if span < USUAL_SPAN { before } else { fresh }
                }
            }
            _ => fresh,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_an_earlier_reading_that_is_neither_too_near_nor_too_old() {
        let mut rates = Rates::default();
        let steps = [
            (0, 0, None),
            (100, 100, None),
            (1_000, 500, Some(500)),
            (10_000, 1_000, Some(100)),
        ];
        let later = [
            (10_100, 1_100, Some(100)),
            (12_000, 3_000, Some(1_000)),
            (500_000, 4_000, None),
        ];
        for (at, used, millicores) in steps.into_iter().chain(later) {
            let mut reading = Reading {
                time: Timestamp::from_millisecond(at).unwrap(),
                ..Reading::default()
            };
            reading.cpu.total = Duration::from_millis(used);
            rates.update([&reading].into_iter());
            assert_eq!(
                rates
                    .nanocores(&reading)
                    .map(|nanocores| nanocores / 1_000_000),
                millicores,
                "at {at} ms"
            );
        }
    }
}
