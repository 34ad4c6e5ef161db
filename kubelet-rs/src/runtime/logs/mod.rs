//! Containers' log files, which the runtime writes: reading, following and rotating them.

mod decoder;
mod files;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod reader;
pub(super) mod record;
mod rotation;
mod tail;

pub(crate) use decoder::LogOptions;
pub(crate) use reader::{FollowSignals, read};
pub(crate) use record::LogStream;
pub(crate) use rotation::rotate_logs;
