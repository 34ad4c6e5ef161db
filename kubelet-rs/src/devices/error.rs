//! Why devices cannot be allocated, and why a device plugin cannot register.

use std::io;

use tonic::Status;

use super::protocol::VERSION;
use crate::runtime;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("it needs {requested} of {resource}, and {available} are healthy and free")]
    InsufficientDevices {
        resource: String,
        requested: usize,
        available: usize,
    },
    #[error("the device plugin for {resource} has not registered")]
    NotRegistered { resource: String },
    #[error("{method} of the plugin for {resource} failed: {}", status.message())]
    Call {
        method: &'static str,
        resource: String,
        status: Status,
    },
    #[error("the plugin for {resource} gave no usable answer to Allocate")]
    InvalidAllocateResponse { resource: String },
    #[error("cannot write {path}: {cause}")]
    WriteCheckpoint {
        path: &'static str,
        cause: io::Error,
    },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum RegistrationError {
    #[error("the plugin for {resource} speaks {versions:?}, but {VERSION} is needed")]
    UnsupportedVersions {
        resource: String,
        versions: Vec<String>,
    },
    #[error("{resource:?} is not the name of an extended resource, such as example.com/widget")]
    InvalidResourceName { resource: String },
    #[error("failed to get device plugin options: {cause}")]
    GetOptions { cause: runtime::Error },
}
