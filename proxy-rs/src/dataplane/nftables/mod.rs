//! The nftables data plane, with one table for each IP family.
//!
//! A frontend is one element of a verdict map, plus one element of a backend map for each backend. Frontends that need
//! the same rules share a chain, so the number of rules does not grow with the number of Services. Only session affinity
//! and the algorithms other than `random` need a chain for each frontend.
//!
//! A packet that is in flight during a commit runs the old rules, but sees the new elements. For that packet, a deleted
//! map and a new chain are both empty, so it would pass without DNAT. To prevent that, maps are refilled instead of
//! recreated, new chains are committed before the elements that refer to them, and a full sync deletes what is stale
//! only once such packets have left.

mod action;
mod audit;
mod base_rules;
mod batch;
mod chains;
mod cleanup;
mod connection;
mod elements;
mod entry;
mod expressions;
#[cfg(test)]
pub(super) mod fake;
mod marker;
mod monitor;
mod rule;
mod sets;
mod table;
mod userdata;

pub(super) use cleanup::{remove_kube_proxy_table, remove_placeholder, remove_table};
pub(super) use connection::Connection;
pub(super) use marker::TableMarker;
pub(super) use monitor::start_monitor;
pub(super) use table::Table;
