//! Errors in flags and configuration files, and where they are.

use std::fmt;
use std::path::PathBuf;

use serde_json::Value;

use super::value_type::ValueError;
use crate::document;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] document::Error),
    /// A file's `apiVersion` or `kind` is not the daemon's.
    #[error("{origin}: must be {expected}")]
    TypeMeta {
        origin: Origin,
        found: Value,
        expected: &'static str,
    },
    #[error("{origin}: {cause}")]
    Value { origin: Origin, cause: ValueError },
}

/// Where the value of a setting came from.
#[derive(Clone, Debug)]
pub enum Origin {
    Flag(&'static str),
    Field { file: PathBuf, path: String },
    Default { key: String },
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => write!(f, "--{flag}"),
            Self::Field { file, path } => write!(f, "{}: field {path}", file.display()),
            Self::Default { key } => f.write_str(key),
        }
    }
}
