//! Watches that never end: they retry with back-off and follow the connection's current client.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher::watcher;
pub use kube::runtime::watcher::{Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

use crate::{Backoff, Causes, Connection};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

/// Every object of a kind that `config` selects, in all namespaces. A listing runs from `Init` to `InitDone`, and may
/// come again at any time: only then is an absent object known to be gone.
pub fn all<K>(connection: Connection, config: Config) -> BoxStream<'static, Event<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let per_client =
        futures::stream::unfold((connection, config), |(mut connection, config)| async {
            let client = connection.client_and_mark_seen().await;
            let mut later = connection.clone();
            let events = retrying(Api::all(client), config.clone())
                .take_until(async move { later.replaced().await });
            Some((events, (connection, config)))
        });
    per_client.flatten().boxed()
}

fn retrying<K>(api: Api<K>, config: Config) -> BoxStream<'static, Event<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let state = (watcher(api, config).boxed(), RETRIES, String::new());
    let next = |(mut events, mut backoff, mut last_error): (
        BoxStream<'static, _>,
        Backoff,
        String,
    )| async move {
        loop {
            match events.next().await? {
                // A listing starts before any request is made, so this says nothing of the server's health.
                Ok(Event::Init) => return Some((Event::Init, (events, backoff, last_error))),
                Ok(event) => return Some((event, (events, RETRIES, String::new()))),
                Err(error) => {
                    let error = Causes(&error).to_string();
                    if error != last_error {
                        tracing::warn!(kind = %K::kind(&()), error, "cannot watch; retrying");
                        last_error = error;
                    }
                    backoff.wait().await;
                }
            }
        }
    };
    futures::stream::unfold(state, next).boxed()
}
