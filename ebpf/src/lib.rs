//! The kernel programs of proxy-rs, their loader and their maps.
