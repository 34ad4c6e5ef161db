//! Runs the real supervisor and pod tasks in paused time, between a fake API server and a fake container runtime.
//!
//! `node` is what a test holds. `rules` judges every call that reaches either fake, in every test. `tests` has one
//! behaviour each, and `histories` draws them at random. Mounts, devices and static pods are left to the lab.

mod api_server;
mod cgroups;
mod faults;
mod histories;
mod node;
mod rules;
mod runtime_service;
mod runtime_state;
mod strategic_merge;
mod tests;
mod world;
