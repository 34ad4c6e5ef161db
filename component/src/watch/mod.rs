//! Watches that never end: they retry with back-off and follow the connection's current client.

mod reflector;
#[cfg(test)]
mod tests;
mod unreadable;

use futures::StreamExt;
use futures::stream::{BoxStream, unfold};
use kube::api::ObjectMeta;

use self::reflector::Reflector;
use crate::Connection;
use crate::api::Kind;

#[derive(Clone, Default)]
pub struct Selection {
    /// None for all namespaces, or for a kind that has none.
    namespace: Option<String>,
    fields: Option<String>,
    labels: Option<String>,
}

impl Selection {
    pub fn by_fields(selector: &str) -> Self {
        Self {
            fields: Some(selector.to_owned()),
            ..Self::default()
        }
    }

    pub fn by_labels(selector: &str) -> Self {
        Self {
            labels: Some(selector.to_owned()),
            ..Self::default()
        }
    }

    pub fn by_name(namespace: Option<&str>, name: &str) -> Self {
        Self {
            namespace: namespace.map(str::to_owned),
            ..Self::by_fields(&format!("metadata.name={name}"))
        }
    }
}

/// A listing runs from `Init` to `InitDone`, and may come again at any time. Only at its end is an absent object known
/// to be gone.
#[derive(Debug, PartialEq)]
pub enum Event<K> {
    Init,
    InitApply(K),
    InitDone,
    Apply(K),
    /// With the object's name, namespace and UID.
    Delete(Box<ObjectMeta>),
    /// In or outside a listing: the object with this name, namespace and UID exists, but cannot be decoded.
    Unreadable(Box<ObjectMeta>),
}

/// Every object of a kind that is selected.
pub fn all<K: Kind>(connection: Connection, selection: Selection) -> BoxStream<'static, Event<K>> {
    let next = async |mut reflector: Reflector<K>| loop {
        if let Ok(event) = reflector.next().await {
            return Some((event, reflector));
        }
    };
    unfold(Reflector::new(connection, selection), next).boxed()
}

/// Each version of one object, or None while it does not exist. An error says nothing of the object.
pub fn named<K: Kind>(
    connection: Connection,
    namespace: Option<&str>,
    name: &str,
) -> BoxStream<'static, Result<Option<K>, String>> {
    let reflector = Reflector::new(connection, Selection::by_name(namespace, name));
    let next = async |mut reflector: Reflector<K>| {
        let mut is_listing = false;
        let news = loop {
            match reflector.next().await {
                Ok(Event::Init) => is_listing = true,
                Ok(Event::InitDone) if is_listing => break Ok(None),
                // The listing had the object, which has been passed on.
                Ok(Event::InitDone) => {}
                Ok(Event::InitApply(object) | Event::Apply(object)) => break Ok(Some(object)),
                Ok(Event::Delete(_)) => break Ok(None),
                Ok(Event::Unreadable(_)) => break Err("it cannot be decoded".to_owned()),
                Err(cause) => break Err(cause),
            }
        };
        Some((news, reflector))
    };
    unfold(reflector, next).boxed()
}
