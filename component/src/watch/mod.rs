//! Watches that never end: they retry with back-off and follow the connection's current client.

mod event;
mod reflector;
mod selector;
#[cfg(test)]
mod tests;
mod undecodable;

use futures::StreamExt;
use futures::stream::{BoxStream, unfold};

pub use self::event::{Error, Event};
use self::reflector::Reflector;
pub use self::selector::Selector;
use crate::ClientHandle;
use crate::api::ApiObject;

/// Watches all selected objects of a kind. Failed requests are logged and retried.
pub fn all<K: ApiObject>(
    connection: ClientHandle,
    selector: Selector,
) -> BoxStream<'static, Event<K>> {
    let next = async |mut reflector: Reflector<K>| loop {
        if let Ok(event) = reflector.next().await {
            return Some((event, reflector));
        }
    };
    unfold(Reflector::new(connection, selector), next).boxed()
}

/// As [`all`], but also yields each failed request.
pub fn all_with_errors<K: ApiObject>(
    connection: ClientHandle,
    selector: Selector,
) -> BoxStream<'static, Result<Event<K>, Error>> {
    let next = async |mut reflector: Reflector<K>| Some((reflector.next().await, reflector));
    unfold(Reflector::new(connection, selector), next).boxed()
}

/// Yields each version of one object, or `None` while it does not exist. An error does not mean that it is gone.
pub fn named<K: ApiObject>(
    connection: ClientHandle,
    namespace: Option<&str>,
    name: &str,
) -> BoxStream<'static, Result<Option<K>, Error>> {
    let reflector = Reflector::new(connection, Selector::by_name(namespace, name));
    let next = async |mut reflector: Reflector<K>| {
        let mut is_listing = false;
        let version = loop {
            match reflector.next().await {
                Ok(Event::Init) => is_listing = true,
                Ok(Event::InitDone) if is_listing => break Ok(None),
                // The list had the object, and an earlier call has yielded it.
                Ok(Event::InitDone) => {}
                Ok(Event::InitApply(object) | Event::Apply(object)) => break Ok(Some(object)),
                Ok(Event::Delete(_)) => break Ok(None),
                Ok(Event::Undecodable(_)) => break Err(Error::Undecodable),
                Err(cause) => break Err(cause),
            }
        };
        Some((version, reflector))
    };
    unfold(reflector, next).boxed()
}
