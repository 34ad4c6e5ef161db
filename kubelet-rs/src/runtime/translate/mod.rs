//! Pure functions that translate a Pod into CRI requests, `resolv.conf` and `/etc/hosts`.
//!
//! The API's types are destructured without `..`. So a field that a later release adds breaks the build until it is
//! implemented here, marked as another module's, or refused in `admission::support`.

mod container;
pub(crate) mod dns;
mod env_file;
pub(crate) mod environment;
pub(crate) mod hosts;
mod options;
pub(crate) mod resources;
mod sandbox;
mod security;
mod sysctls;

pub(crate) use self::container::{ContainerConfigError, container_config};
pub(crate) use self::env_file::EnvFile;
pub(crate) use self::hosts::FqdnTooLongError;
pub(crate) use self::options::{
    DeviceRunContainerOptions, NodeContext, Pinning, RunContainerOptions, SandboxOptions,
};
pub(crate) use self::sandbox::sandbox_config;
