//! Why admission refuses a pod or a resize.

/// The reason and the message appear in the pod's status and in an event.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rejection {
    pub(crate) reason: String,
    pub(crate) message: String,
}

pub(super) fn reject(reason: &str, message: impl Into<String>) -> Result<(), Rejection> {
    Err(Rejection {
        reason: reason.to_owned(),
        message: message.into(),
    })
}
