//! Black-box tests of pods on the kubelet.

mod admission;
mod control_plane;
mod deletion;
mod dns;
mod environment;
mod ephemeral;
mod hooks;
mod image_credentials;
mod image_pulls;
mod init;
mod kubelet_restart;
mod namespaces;
mod node;
mod node_changes;
mod probe_servers;
mod probe_timing;
mod probes;
mod restarts;
mod runtime_state;
mod scale;
mod security;
mod sidecars;
mod static_pods;
mod status;
mod support;
mod workloads;
