//! Which eviction thresholds are crossed, and for how long. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::config::Config;
use crate::machine::{Pressure, threshold};
use crate::stats::Headroom;

/// In the order in which they are acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Signal {
    Memory,
    /// What all pods together have left, which has the hard threshold of the node's memory.
    PodsMemory,
    NodeBytes,
    NodeInodes,
    ImageBytes,
    ImageInodes,
    Pids,
}

pub(super) type Readings = BTreeMap<Signal, Headroom>;

impl Signal {
    const ALL: [Self; 7] = [
        Self::Memory,
        Self::PodsMemory,
        Self::NodeBytes,
        Self::NodeInodes,
        Self::ImageBytes,
        Self::ImageInodes,
        Self::Pids,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::PodsMemory => "allocatableMemory.available",
            Self::NodeBytes => "nodefs.available",
            Self::NodeInodes => "nodefs.inodesFree",
            Self::ImageBytes => "imagefs.available",
            Self::ImageInodes => "imagefs.inodesFree",
            Self::Pids => "pid.available",
        }
    }

    pub(super) fn resource(self) -> &'static str {
        match self {
            Self::Memory | Self::PodsMemory => "memory",
            Self::NodeBytes | Self::ImageBytes => "ephemeral-storage",
            Self::NodeInodes | Self::ImageInodes => "inodes",
            Self::Pids => "pids",
        }
    }

    pub(super) fn is_disk(self) -> bool {
        matches!(self.resource(), "ephemeral-storage" | "inodes")
    }

    pub(super) fn is_image_disk(self) -> bool {
        matches!(self, Self::ImageBytes | Self::ImageInodes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Breach {
    pub(super) signal: Signal,
    pub(super) is_hard: bool,
    pub(super) threshold: i64,
    pub(super) available: i64,
}

struct Threshold {
    signal: Signal,
    level: String,
    minimum_reclaim: String,
    /// None for a hard threshold.
    grace: Option<Duration>,
    crossed_since: Option<Instant>,
    last_crossed: Option<Instant>,
}

pub(super) struct Thresholds {
    all: Vec<Threshold>,
    transition_period: Duration,
}

impl Thresholds {
    pub(super) fn new(config: &Config) -> Self {
        let limits_pods = config
            .enforce_node_allocatable
            .iter()
            .any(|what| what == "pods");
        let of_signal = |signal: Signal| {
            let key = signal.name();
            let grace = config
                .eviction_soft_grace_period
                .get(key)
                .map_or(Duration::ZERO, |grace| grace.0);
            let mut levels = vec![
                (key, config.eviction_hard.get(key), None),
                (key, config.eviction_soft.get(key), Some(grace)),
            ];
            // As upstream's `addAllocatableThresholds`, which leaves the soft one out.
            if signal == Signal::PodsMemory && limits_pods {
                let key = Signal::Memory.name();
                levels.insert(0, (key, config.eviction_hard.get(key), None));
            }
            levels.into_iter().filter_map(move |(key, level, grace)| {
                let minimum_reclaim = config
                    .eviction_minimum_reclaim
                    .get(key)
                    .cloned()
                    .unwrap_or_default();
                Some(Threshold {
                    signal,
                    level: level?.clone(),
                    minimum_reclaim,
                    grace,
                    crossed_since: None,
                    last_crossed: None,
                })
            })
        };
        Self {
            all: Signal::ALL.into_iter().flat_map(of_signal).collect(),
            transition_period: config.eviction_pressure_transition_period,
        }
    }

    /// The first threshold that calls for an eviction. Once crossed, one stays so until its minimum reclaim is met.
    pub(super) fn update(&mut self, readings: &Readings, now: Instant) -> Option<Breach> {
        let mut breaches = Vec::new();
        for each in &mut self.all {
            let Some(Headroom {
                available,
                capacity,
            }) = readings.get(&each.signal).copied()
            else {
                continue;
            };
            let level = threshold(&each.level, capacity);
            let grace = each.grace.unwrap_or_default();
            let is_acted_on = each.crossed_since.is_some_and(|since| now >= since + grace);
            let margin = if is_acted_on {
                threshold(&each.minimum_reclaim, capacity)
            } else {
                0
            };
            if level == 0 || available >= level.saturating_add(margin) {
                each.crossed_since = None;
                continue;
            }
            each.last_crossed = Some(now);
            if now >= *each.crossed_since.get_or_insert(now) + grace {
                breaches.push(Breach {
                    signal: each.signal,
                    is_hard: each.grace.is_none(),
                    threshold: level,
                    available,
                });
            }
        }
        breaches.first().copied()
    }

    pub(super) fn pressure(&self, now: Instant) -> Pressure {
        let is_recent = |each: &&Threshold| {
            each.crossed_since.is_some()
                || each
                    .last_crossed
                    .is_some_and(|last| now < last + self.transition_period)
        };
        let any = |is_kind: fn(Signal) -> bool| {
            self.all
                .iter()
                .filter(is_recent)
                .any(|each| is_kind(each.signal))
        };
        Pressure {
            memory: any(|signal| signal.resource() == "memory"),
            disk: any(Signal::is_disk),
            pids: any(|signal| signal == Signal::Pids),
        }
    }

    /// The bytes that can still be taken before a hard memory threshold is crossed.
    pub(super) fn memory_margin(&self, readings: &Readings) -> Option<i64> {
        let hard = self
            .all
            .iter()
            .filter(|each| each.grace.is_none() && each.signal.resource() == "memory");
        hard.filter_map(|each| {
            readings
                .get(&each.signal)
                .map(|left| left.available - threshold(&each.level, left.capacity))
        })
        .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soft_threshold_waits_then_holds_until_enough_is_reclaimed() {
        let flags = [
            "--eviction-hard=nodefs.available<5%",
            "--eviction-soft=nodefs.available<20%",
            "--eviction-soft-grace-period=nodefs.available=60s",
            "--eviction-minimum-reclaim=nodefs.available=10",
        ];
        let (mut thresholds, start) = (Thresholds::new(&Config::for_test(&flags)), Instant::now());
        // Seconds, what is free of 100, whether a hard or a soft threshold evicts, and whether there is pressure.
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
            let breach = thresholds.update(
                &[(
                    Signal::NodeBytes,
                    Headroom {
                        available,
                        capacity: 100,
                    },
                )]
                .into(),
                now,
            );
            assert_eq!(
                (
                    breach.map(|breach| breach.is_hard),
                    thresholds.pressure(now).disk
                ),
                (evicts, pressure),
                "at {second} s"
            );
        }
    }

    #[test]
    fn only_the_hard_memory_threshold_applies_to_all_pods_together() {
        let flags = [
            "--eviction-hard=memory.available<10",
            "--eviction-soft=memory.available<50",
            "--eviction-soft-grace-period=memory.available=1s",
        ];
        let mut thresholds = Thresholds::new(&Config::for_test(&flags));
        let mut is_pressed = |available| {
            let readings = [(
                Signal::PodsMemory,
                Headroom {
                    available,
                    capacity: 100,
                },
            )]
            .into();
            thresholds.update(&readings, Instant::now());
            thresholds.pressure(Instant::now()).memory
        };
        assert_eq!([is_pressed(20), is_pressed(5)], [false, true]);
    }
}
