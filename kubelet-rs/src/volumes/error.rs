//! Why a volume cannot be mounted or unmounted.

use std::io;
use std::path::{Path, PathBuf};

use tonic::Code;

use crate::panic_recovery::Panicked;
use crate::sources::objects::ObjectReadError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Panicked(#[from] Panicked),
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("cannot {action}: {}", describe(cause))]
    Api {
        action: String,
        cause: Box<kube::Error>,
    },
    #[error(transparent)]
    ObjectReadError(#[from] ObjectReadError),
    #[error("rpc error: code = {:?} desc = {} ({method} of CSI driver {driver})", status.code(), status.message())]
    Driver {
        driver: String,
        method: &'static str,
        status: Box<tonic::Status>,
    },
    #[error("`{command}` failed: {output}")]
    Command { command: String, output: String },
    #[error(
        "failed to prepare subPath for volumeMount {volume:?} of container {container:?}: {cause}"
    )]
    SubPath {
        volume: String,
        container: String,
        cause: Box<Error>,
    },
    #[error("cannot generate a key of type {key_type:?}: {cause}")]
    KeyGeneration { key_type: String, cause: String },
    #[error("cannot start a thread: {cause}")]
    SpawnThread { cause: io::Error },
    #[error("the work on the volume panicked")]
    ThreadPanicked,
    /// Something in the pod's spec, in the cluster or on the node must change first. The text says what.
    #[error("{0}")]
    FailedPrecondition(String),
    #[error(
        "attaching volumes from the kubelet is not supported, and enableControllerAttachDetach is false"
    )]
    NoAttachController,
    #[error("the pod is stopping")]
    Stopped,
}

impl Error {
    pub(super) fn api(action: String, cause: kube::Error) -> Self {
        Self::Api {
            action,
            cause: Box::new(cause),
        }
    }

    /// As upstream's `isFinalError`: the driver rejected the call, so the operation is certainly not still in progress.
    pub(super) fn is_final(&self) -> bool {
        let transient_codes = [
            Code::Cancelled,
            Code::DeadlineExceeded,
            Code::Unavailable,
            Code::ResourceExhausted,
            Code::Aborted,
        ];
        let Self::Driver { status, .. } = self else {
            return false;
        };
        // A status with a source did not come from the driver: tonic made it from a connection error.
        let is_from_driver = std::error::Error::source(status).is_none();
        is_from_driver && !transient_codes.contains(&status.code())
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => component::Causes(other).to_string(),
    }
}

/// Returns an `Error::FailedPrecondition` with a formatted message.
macro_rules! failed_precondition {
    ($($message:tt)*) => {
        return Err($crate::volumes::error::Error::FailedPrecondition(format!($($message)*)))
    };
}
pub(super) use failed_precondition;

pub(super) trait FileResult<T>: Sized {
    /// Adds the operation and the path to an error.
    fn with_path(self, action: &'static str, path: &Path) -> Result<T, Error>;

    /// Like `with_path`, but returns `None` if the file does not exist.
    fn if_found(self, action: &'static str, path: &Path) -> Result<Option<T>, Error> {
        match self.with_path(action, path) {
            Err(Error::File { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}

impl<T, E: Into<io::Error>> FileResult<T> for Result<T, E> {
    fn with_path(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::File {
            action,
            path: path.to_owned(),
            cause: cause.into(),
        })
    }
}
