//! Tracks which eviction thresholds are met, and for how long. It does no I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::signals::{Observations, PressureCondition, Resource, Signal};
use crate::config::Config;
use crate::machine;
use crate::stats::Observation;

/// A threshold that has been met for its whole grace period, and so calls for an eviction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct MetThreshold {
    pub(super) signal: Signal,
    pub(super) is_hard: bool,
    /// The threshold's value, in the signal's unit.
    pub(super) quantity: i64,
    pub(super) available: i64,
}

struct Threshold {
    signal: Signal,
    /// A quantity or a percentage, as is `minimum_reclaim`.
    value: String,
    minimum_reclaim: String,
    /// None for a hard threshold.
    grace_period: Option<Duration>,
    /// None unless the threshold is met now.
    met_since: Option<Instant>,
    last_met_at: Option<Instant>,
}

pub(super) struct Thresholds {
    all: Vec<Threshold>,
    pressure_transition_period: Duration,
}

impl Thresholds {
    pub(super) fn new(config: &Config) -> Self {
        let enforces_pods = config.enforces_allocatable_on_pods();
        let mut all = Vec::new();
        for signal in Signal::ALL {
            // As upstream's `addAllocatableThresholds`, copy only the hard threshold.
            if signal == Signal::AllocatableMemoryAvailable && enforces_pods {
                let node_memory = Threshold::hard(Signal::MemoryAvailable, config);
                all.extend(node_memory.map(|threshold| Threshold {
                    signal,
                    ..threshold
                }));
            }
            all.extend(Threshold::hard(signal, config));
            all.extend(Threshold::soft(signal, config));
        }
        Self {
            all,
            pressure_transition_period: config.eviction_pressure_transition_period,
        }
    }

    /// Records the observations, and returns the first threshold that calls for an eviction.
    pub(super) fn update(
        &mut self,
        observations: &Observations,
        now: Instant,
    ) -> Option<MetThreshold> {
        let mut first_met = None;
        for threshold in &mut self.all {
            if let Some(&observation) = observations.get(&threshold.signal) {
                let met = threshold.update(observation, now);
                first_met = first_met.or(met);
            }
        }
        first_met
    }

    /// Also during a grace period.
    pub(super) fn is_any_met(&self) -> bool {
        self.all
            .iter()
            .any(|threshold| threshold.met_since.is_some())
    }

    /// A condition holds while one of its thresholds is met, and for the transition period after that.
    pub(super) fn has_pressure(&self, condition: PressureCondition, now: Instant) -> bool {
        let was_met_recently = |threshold: &Threshold| {
            threshold.met_since.is_some()
                || threshold
                    .last_met_at
                    .is_some_and(|last| now < last + self.pressure_transition_period)
        };
        self.all
            .iter()
            .filter(|threshold| threshold.signal.condition() == condition)
            .any(was_met_recently)
    }

    /// The bytes that can still be allocated before a hard memory threshold is met.
    pub(super) fn memory_margin(&self, observations: &Observations) -> Option<i64> {
        self.all
            .iter()
            .filter(|threshold| {
                threshold.is_hard() && threshold.signal.resource() == Resource::Memory
            })
            .filter_map(|threshold| {
                let observation = observations.get(&threshold.signal)?;
                Some(
                    observation.available
                        - machine::eviction_threshold(&threshold.value, observation.capacity),
                )
            })
            .min()
    }
}

impl Threshold {
    fn hard(signal: Signal, config: &Config) -> Option<Self> {
        let value = config.eviction_hard.get(signal.threshold_name())?;
        Some(Self::new(signal, value, None, config))
    }

    fn soft(signal: Signal, config: &Config) -> Option<Self> {
        let value = config.eviction_soft.get(signal.threshold_name())?;
        let grace_period = config
            .eviction_soft_grace_period
            .get(signal.threshold_name())
            .map_or(Duration::ZERO, |period| period.0);
        Some(Self::new(signal, value, Some(grace_period), config))
    }

    fn new(signal: Signal, value: &str, grace_period: Option<Duration>, config: &Config) -> Self {
        let minimum_reclaim = config.eviction_minimum_reclaim.get(signal.threshold_name());
        Self {
            signal,
            value: value.to_owned(),
            minimum_reclaim: minimum_reclaim.cloned().unwrap_or_default(),
            grace_period,
            met_since: None,
            last_met_at: None,
        }
    }

    fn is_hard(&self) -> bool {
        self.grace_period.is_none()
    }

    fn is_past_grace_period(&self, now: Instant) -> bool {
        self.met_since
            .is_some_and(|since| now >= since + self.grace_period.unwrap_or_default())
    }

    /// Once its grace period has passed, a threshold stays met until the minimum reclaim is available too.
    fn update(&mut self, observation: Observation, now: Instant) -> Option<MetThreshold> {
        let Observation {
            available,
            capacity,
        } = observation;
        let quantity = machine::eviction_threshold(&self.value, capacity);
        let minimum_reclaim = if self.is_past_grace_period(now) {
            machine::eviction_threshold(&self.minimum_reclaim, capacity)
        } else {
            0
        };
        if quantity == 0 || available >= quantity.saturating_add(minimum_reclaim) {
            self.met_since = None;
            return None;
        }
        self.last_met_at = Some(now);
        self.met_since = self.met_since.or(Some(now));
        self.is_past_grace_period(now).then_some(MetThreshold {
            signal: self.signal,
            is_hard: self.is_hard(),
            quantity,
            available,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soft_threshold_waits_for_its_grace_period_and_holds_until_the_minimum_reclaim() {
        let flags = [
            "--eviction-hard=nodefs.available<5%",
            "--eviction-soft=nodefs.available<20%",
            "--eviction-soft-grace-period=nodefs.available=60s",
            "--eviction-minimum-reclaim=nodefs.available=10",
        ];
        let mut thresholds = Thresholds::new(&Config::for_test(&flags));
        let start = Instant::now();
        // The time in seconds, the bytes available of 100, whether the threshold that evicts is hard, and DiskPressure.
        let history = [
            (0, 50, None, false),
            (10, 15, None, true),
            (70, 15, Some(false), true),
            (80, 25, Some(false), true),
            (90, 31, None, true),
            (400, 25, None, false),
            (410, 4, Some(true), true),
        ];
        for (second, available, evicts, pressure) in history {
            let now = start + Duration::from_secs(second);
            let met = thresholds.update(
                &[(
                    Signal::NodeFsAvailable,
                    Observation {
                        available,
                        capacity: 100,
                    },
                )]
                .into(),
                now,
            );
            assert_eq!(met.map(|met| met.is_hard), evicts, "at {second} s");
            assert_eq!(
                thresholds.has_pressure(PressureCondition::Disk, now),
                pressure,
                "at {second} s"
            );
        }
    }

    #[test]
    fn the_container_filesystem_has_the_thresholds_of_the_nodes() {
        let flags = ["--eviction-hard=nodefs.available<10,containerfs.available<50"];
        let mut thresholds = Thresholds::new(&Config::for_test(&flags));
        let mut met_at = |available| {
            let observation = Observation {
                available,
                capacity: 100,
            };
            let observations = [(Signal::ContainerFsAvailable, observation)].into();
            let met = thresholds.update(&observations, Instant::now());
            met.map(|met| met.signal)
        };
        assert_eq!(
            [met_at(20), met_at(5)],
            [None, Some(Signal::ContainerFsAvailable)]
        );
    }

    #[test]
    fn only_the_hard_memory_threshold_applies_to_allocatable_memory() {
        let flags = [
            "--eviction-hard=memory.available<10",
            "--eviction-soft=memory.available<50",
            "--eviction-soft-grace-period=memory.available=1s",
        ];
        let mut thresholds = Thresholds::new(&Config::for_test(&flags));
        let mut has_pressure = |available| {
            let observations = [(
                Signal::AllocatableMemoryAvailable,
                Observation {
                    available,
                    capacity: 100,
                },
            )]
            .into();
            thresholds.update(&observations, Instant::now());
            thresholds.has_pressure(PressureCondition::Memory, Instant::now())
        };
        assert_eq!([has_pressure(20), has_pressure(5)], [false, true]);
    }
}
