//! What kubelet-rs and proxy-rs both need.
