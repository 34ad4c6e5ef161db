//! How the node shares out and protects its resources.

mod cgroups;
mod devices;
mod dra;
mod dra_faults;
mod eviction;
mod eviction_order;
mod garbage_collection;
mod host;
mod resize;
mod shutdown;
mod topology;
