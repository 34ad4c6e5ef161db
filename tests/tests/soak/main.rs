//! What takes many minutes. `make soak` runs it, and CI does not.

mod cpu_scaling;
mod leaks;
mod timers;
