//! Faults and bad input. `SEED` orders the faults, and `KILLS` is how often a daemon is killed.

mod bad_input;
mod catalogue;
mod storm;
mod unusual_days;
