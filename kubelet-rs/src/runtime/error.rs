//! The error of a call to the runtime.

use tonic::{Code, Status};

/// It is displayed as Go's gRPC displays it, since alerts and tests match that text.
#[derive(Clone, Debug, thiserror::Error)]
#[error("rpc error: code = {code:?} desc = {message}")]
pub(crate) struct Error {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self {
            code: status.code(),
            message: status.message().to_owned(),
        }
    }
}

/// Turns `NotFound` into `None`. Any sandbox or container may have been removed since it was listed.
pub(super) fn ignore_not_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.code == Code::NotFound => Ok(None),
        result => result.map(Some),
    }
}
