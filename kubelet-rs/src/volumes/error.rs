use std::io;
use std::path::{Path, PathBuf};

use crate::sources::objects::Unreadable;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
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
    Unreadable(#[from] Unreadable),
    #[error("rpc error: code = {:?} desc = {} ({call} of CSI driver {driver})", status.code(), status.message())]
    Driver {
        driver: String,
        call: &'static str,
        status: Box<tonic::Status>,
    },
    #[error("`{command}` failed: {output}")]
    Command { command: String, output: String },
    /// The pod, the cluster or the node is not as the volume needs it.
    #[error("{0}")]
    Unmet(String),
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

    /// As upstream's `isFinalError`: the driver has refused the call, and is known not to be still at work on it.
    pub(super) fn is_final(&self) -> bool {
        let may_go_on = [
            Code::Cancelled,
            Code::DeadlineExceeded,
            Code::Unavailable,
            Code::ResourceExhausted,
            Code::Aborted,
        ];
        // A status with a source was made on our side, of a connection that broke.
        matches!(self, Self::Driver { status, .. } if !may_go_on.contains(&status.code()) && std::error::Error::source(status).is_none())
    }
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => component::Causes(other).to_string(),
    }
}

/// Returns an `Error::Unmet` with a formatted message.
macro_rules! unmet {
    ($($message:tt)*) => {
        return Err($crate::volumes::Error::Unmet(format!($($message)*)))
    };
}
use tonic::Code;
pub(super) use unmet;

pub(super) trait FileResult<T>: Sized {
    /// Names the operation and its file.
    fn at(self, action: &'static str, path: &Path) -> Result<T, Error>;

    /// Like `at`, but a missing file gives `None`.
    fn if_found(self, action: &'static str, path: &Path) -> Result<Option<T>, Error> {
        match self.at(action, path) {
            Err(Error::File { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other.map(Some),
        }
    }
}

impl<T, E: Into<io::Error>> FileResult<T> for Result<T, E> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::File {
            action,
            path: path.to_owned(),
            cause: cause.into(),
        })
    }
}
