//! How the node shares out and protects its resources.

mod cgroups;
mod clean_up;
mod devices;
mod eviction;
mod eviction_order;
mod resize;
mod shutdown;
