//! How a new connection's backend is chosen.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(crate) enum Algorithm {
    #[default]
    Random,
    RoundRobin,
    /// A consistent hash of the client's IP.
    SourceHash,
}

/// The value of a Service's annotation that names no algorithm.
#[derive(Debug, PartialEq, Eq, thiserror::Error, Deserialize, Serialize)]
#[error(
    "The annotation {} is {:?}, which is none of random, round-robin and source-hash. The default applies",
    Algorithm::ANNOTATION,
    .0
)]
pub(crate) struct UnknownAlgorithm(Box<str>);

impl Algorithm {
    pub const ANNOTATION: &str = "proxy-rs/algorithm";
    /// How much of a wrong value is kept for the event. An annotation may have 256 KiB.
    const MAX_QUOTED_CHARACTERS: usize = 64;

    pub fn parse(text: &str) -> Result<Self, UnknownAlgorithm> {
        [Self::Random, Self::RoundRobin, Self::SourceHash]
            .into_iter()
            .find(|algorithm| algorithm.to_string() == text.trim())
            .ok_or_else(|| {
                UnknownAlgorithm(text.chars().take(Self::MAX_QUOTED_CHARACTERS).collect())
            })
    }

    /// The equivalent of an IPVS scheduler. kube-proxy gives all backends one weight, so `wrr` is `rr`.
    pub fn from_ipvs_scheduler(scheduler: &str) -> Option<Self> {
        match scheduler {
            "rr" | "wrr" => Some(Self::RoundRobin),
            "sh" | "mh" => Some(Self::SourceHash),
            _ => None,
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Random => "random",
            Self::RoundRobin => "round-robin",
            Self::SourceHash => "source-hash",
        })
    }
}
