//! What takes many minutes. `make soak` runs it, and CI does not.

mod growth;
mod timers;
