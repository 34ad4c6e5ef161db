//! Faults and bad input. `SEED` orders the faults, and `KILLS` is how often a daemon is killed at random.
//! The kubelet is also killed after one in every `STRIDE` of the changes to files that a pod takes.

mod api_server;
mod bad_input;
mod catalogue;
mod runtime;
mod storm;
mod unusual_days;
