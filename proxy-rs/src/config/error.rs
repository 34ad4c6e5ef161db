//! Why the proxy cannot use its flags and file.

use component::config::{self, Origin};
use component::document::{self, ErrorKind};
use component::features::UnknownRelease;
use serde_json::Value;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Read(config::Error),
    /// The file's `apiVersion` or `kind` is wrong.
    #[error("{origin}: it is {found}, and must be {expected}")]
    TypeMeta {
        origin: Origin,
        found: Value,
        expected: &'static str,
    },
    #[error(transparent)]
    InvalidFile(document::Error),
    /// There is no file, and a field that a flag stands for is invalid.
    #[error("the flags are wrong in the {0}")]
    InvalidFlags(ErrorKind),
    #[error("--{flag} is not supported: {reason}")]
    RefusedFlag {
        flag: &'static str,
        reason: &'static str,
    },
    #[error("{origin} is wrong")]
    Release {
        origin: &'static str,
        source: UnknownRelease,
    },
    #[error("--ebpf-max-backends must be at least 1")]
    MaxBackendsTooLow,
}

impl From<config::Error> for Error {
    fn from(error: config::Error) -> Self {
        match error {
            config::Error::TypeMeta {
                origin,
                found,
                expected,
            } => Self::TypeMeta {
                origin,
                found,
                expected,
            },
            other => Self::Read(other),
        }
    }
}

pub(super) fn invalid_field(field: &str, cause: impl Into<String>) -> ErrorKind {
    ErrorKind::Field {
        field: field.to_owned(),
        cause: cause.into(),
    }
}
