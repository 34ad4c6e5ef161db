//! Durations as Go writes them, such as `1h30m` or `250ms`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Each unit, with its length in nanoseconds.
const UNITS: [(&str, f64); 8] = [
    ("ns", 1.0),
    ("us", 1e3),
    ("µs", 1e3),
    ("μs", 1e3),
    ("ms", 1e6),
    ("s", 1e9),
    ("m", 6e10),
    ("h", 3.6e12),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GoDuration(pub Duration);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a duration such as 300ms, 10s or 1h30m")]
pub struct InvalidDuration(String);

impl GoDuration {
    /// This duration, or `default` if it is zero, as is usual in a component's configuration.
    pub fn or(self, default: Duration) -> Duration {
        if self.0.is_zero() { default } else { self.0 }
    }
}

impl FromStr for GoDuration {
    type Err = InvalidDuration;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_nanoseconds(text)
            .map(|nanos| Self(Duration::from_nanos(nanos)))
            .ok_or_else(|| InvalidDuration(text.to_owned()))
    }
}

fn parse_nanoseconds(text: &str) -> Option<u64> {
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(0);
    }
    let mut total = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        total += number.parse::<f64>().ok()? * UNITS.iter().find(|(name, _)| *name == unit)?.1;
        if tail.is_empty() {
            return (total < i64::MAX as f64).then_some(total.round() as u64);
        }
        rest = tail;
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let minutes = self.0.as_secs() / 60;
        let seconds = (self.0 - Duration::from_secs(minutes * 60)).as_nanos() as f64 / 1e9;
        match self.0.as_secs() {
            0 if !self.0.is_zero() => write!(f, "{:?}", self.0),
            _ if minutes >= 60 => write!(f, "{}h{}m{seconds}s", minutes / 60, minutes % 60),
            _ if minutes > 0 => write!(f, "{minutes}m{seconds}s"),
            _ => write!(f, "{seconds}s"),
        }
    }
}

impl Serialize for GoDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for GoDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_and_prints_as_go_does() {
        let cases = [
            ("0", "0s"),
            ("90s", "1m30s"),
            ("1.5h", "1h30m0s"),
            ("250ms", "250ms"),
            ("1s500ms", "1.5s"),
        ];
        for (given, printed) in cases {
            assert_eq!(given.parse::<GoDuration>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn rejects_invalid_durations() {
        for text in ["", "10", "s", "1d", "-1s", "1s5", "1..2s", "9999999999h"] {
            assert!(text.parse::<GoDuration>().is_err(), "{text}");
        }
    }
}
