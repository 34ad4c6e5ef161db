//! What takes many minutes. `make soak` runs it, and CI does not.

mod cost;
mod growth;
mod timers;
