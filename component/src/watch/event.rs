//! What a watch yields.

use kube::api::ObjectMeta;

/// A list runs from `Init` to `InitDone`, and may be repeated at any time. An object that it lacks is known to be gone
/// only at `InitDone`.
#[derive(Debug, PartialEq)]
pub enum Event<K> {
    Init,
    InitApply(K),
    InitDone,
    Apply(K),
    /// Holds only the object's name, namespace and UID.
    Delete(Box<ObjectMeta>),
    /// The object with this name, namespace and UID exists, but cannot be decoded. It can come during a list too.
    Undecodable(Box<ObjectMeta>),
}

/// Why the state of a watched object is unknown for now. The watch retries by itself.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A list or watch request failed. Holds the client's error with its causes, since that error cannot be cloned.
    #[error("{0}")]
    Request(String),
    #[error("it cannot be decoded")]
    Undecodable,
}
