//! Black-box tests of pods on the kubelet.

mod admission;
mod adoption;
mod control_plane;
mod crowds;
mod deletion;
mod environment;
mod ephemeral;
mod hooks;
mod image_credentials;
mod image_pulls;
mod init;
mod namespaces;
mod naming;
mod node;
mod node_changes;
mod probe_servers;
mod probe_timing;
mod probes;
mod restarts;
mod runtime_state;
mod security;
mod sidecars;
mod static_pods;
mod status;
mod support;
mod workloads;
