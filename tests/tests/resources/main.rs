//! How the node shares out and protects its resources.

mod cgroups;
mod devices;
mod eviction;
mod resize;
mod shutdown;
mod turnover;
