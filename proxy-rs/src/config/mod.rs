//! Flags and `KubeProxyConfiguration` become one validated [`Config`].

mod error;
mod features;
mod file;
mod flags;
mod invocation;
mod node_ports;
#[cfg(test)]
mod tests;
mod validated;

pub(crate) use features::{GATES, RELEASE_LIMIT_VARIABLE};
pub(crate) use flags::command;
pub(crate) use invocation::{Action, Invocation};
pub(crate) use validated::{Config, ProxyMode};
