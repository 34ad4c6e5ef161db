//! Containers' log files, which the runtime writes: reading, following and rotating them.

mod decoder;
mod files;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod reader;
mod rotation;
mod tail;

use std::io;

pub(crate) use decoder::Selection;
pub(crate) use reader::{Follow, read};
pub(crate) use rotation::rotate_logs;

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
