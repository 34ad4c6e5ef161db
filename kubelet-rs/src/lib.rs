//! A Kubernetes node agent that replaces the kubelet. `ARCHITECTURE.md` says how its parts fit.
#![allow(dead_code, unused_imports, reason = "the parts are not wired together yet")]

mod config;
mod file_watch;
mod identity;
mod node;
mod pod;
mod quantity;
mod runtime;
mod server;
mod sources;
mod stats;
mod volumes;
