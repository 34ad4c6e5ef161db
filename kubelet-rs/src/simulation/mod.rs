//! Runs the real supervisor and pod tasks in paused time, between a fake API server and a fake container runtime.
//!
//! A test drives a `node::TestNode`. In every test, `invariants` checks each call that reaches either fake. Each test
//! in `tests` covers one behaviour, and `histories` generates random ones. Mounts, devices and static pods are left
//! to the black-box tests.

mod api_server;
mod api_service;
mod cgroups;
mod clock;
mod fault_injection;
mod faults;
mod histories;
mod invariants;
mod node;
mod runtime_service;
mod runtime_state;
mod strategic_merge;
mod tests;
mod world;
