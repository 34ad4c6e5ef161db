//! The settings that share memory out between the QoS classes.

use serde::Deserialize;

/// The default of `memoryThrottlingFactor` until 1.36.
pub(super) const OLD_THROTTLING_FACTOR: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum MemoryReservationPolicy {
    None,
    TieredReservation,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct QosReserved {
    pub(crate) memory: Option<Percentage>,
}

/// A whole percentage, from `0%` to `100%`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Percentage(u8);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a whole percentage from 0% to 100%")]
pub(crate) struct InvalidPercentage(String);

impl TryFrom<String> for Percentage {
    type Error = InvalidPercentage;

    fn try_from(text: String) -> Result<Self, InvalidPercentage> {
        match text.strip_suffix('%').map(str::parse) {
            Some(Ok(percent @ 0..=100)) => Ok(Self(percent)),
            _ => Err(InvalidPercentage(text)),
        }
    }
}

impl Percentage {
    pub(crate) fn of(self, amount: i64) -> i64 {
        amount.saturating_mul(self.0.into()) / 100
    }
}
