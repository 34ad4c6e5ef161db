//! Keeps a periodic task from logging the same failure each time.

use std::fmt::Display;

/// The message of the last attempt, if it failed.
#[derive(Default)]
pub(crate) struct LastError(Option<String>);

impl LastError {
    /// Returns the error, unless the previous attempt failed in the same way.
    pub(crate) fn update<E: Display>(&mut self, error: Option<E>) -> Option<E> {
        let previous = std::mem::replace(&mut self.0, error.as_ref().map(E::to_string));
        error.filter(|_| previous != self.0)
    }
}
