//! A Pod becomes CRI requests and files. All of it is pure.
//!
//! The API's types are taken apart without `..`, so a field that a later release adds stops the build until it is
//! implemented here, left to another part by name, or refused in `admission::support`.

mod container;
pub(crate) mod dns;
pub(crate) mod environment;
pub(crate) mod hosts;
pub(crate) mod resources;
mod sandbox;
mod security;

use std::net::IpAddr;

pub(crate) use self::container::{Equipment, Run, container};
pub(crate) use self::sandbox::{Placement, sandbox};
use crate::config::Config;
use crate::machine::Machine;

/// The node, as far as it shapes a pod.
#[derive(Clone, Copy)]
pub(crate) struct Host<'a> {
    pub(crate) config: &'a Config,
    pub(crate) machine: &'a Machine,
    pub(crate) ips: &'a [IpAddr],
}

fn strings<'a, const N: usize>(
    pairs: [(&'a str, &'a str); N],
) -> impl Iterator<Item = (String, String)> {
    pairs
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
}
