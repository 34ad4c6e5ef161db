//! Lists objects and then watches them, as client-go's reflector does.
//!
//! kube's watcher fails a whole list for one object, has no timeout on lists, and does not back off between them.

use std::marker::PhantomData;
use std::time::Duration;
use std::{io, vec};

use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt};
use http::StatusCode;
use http::header::ACCEPT_ENCODING;
use kube::api::{ListParams, ObjectMeta};
use kube::core::Status;
use kube::{Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};

use super::event::{self, Event};
use super::selector::Selector;
use super::undecodable::UndecodableObjects;
use crate::api::{Api, ApiObject, status_code, with_request_timeout};
use crate::{Backoff, Causes, ClientHandle, decode};

const PAGE_SIZE: u32 = 500;
/// Each watch asks for a random timeout in this range, as client-go's does, so that they do not all end together.
const WATCH_TIMEOUT_SECONDS: std::ops::Range<u32> = 300..600;
/// A watch that is still open this long after its timeout is assumed to have lost its connection.
const WATCH_GRACE_PERIOD: Duration = Duration::from_secs(10);
/// A watch that ends sooner counts as a failure.
const MIN_WATCH_DURATION: Duration = Duration::from_secs(1);

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// Starts low, because the node authorizer forbids a new pod's objects only until it has seen the pod too.
const FORBIDDEN_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(5));
/// Lists are expensive for the API server, so repeated ones back off further than other retries.
const RELIST_BACKOFF: Backoff = Backoff::new(Duration::from_millis(800), Duration::from_secs(30));
/// A list that is needed this long after the last one resets [`RELIST_BACKOFF`].
const RELIST_RESET_PERIOD: Duration = Duration::from_secs(30);

pub(super) struct Reflector<K> {
    connection: ClientHandle,
    selector: Selector,
    phase: Phase,
    /// The resource version that a watch resumes from.
    resource_version: String,
    /// How long to wait before the next step.
    delay: Duration,
    retry_backoff: Backoff,
    forbidden_backoff: Backoff,
    relist_backoff: Backoff,
    last_page_at: Option<Instant>,
    last_error: String,
    undecodable: UndecodableObjects,
    kind: PhantomData<fn() -> K>,
}

enum Phase {
    NeedsList,
    Listing {
        items: vec::IntoIter<Box<RawValue>>,
        /// The token for the next page, which is empty for the first. None on the last page.
        continue_token: Option<String>,
    },
    NeedsWatch,
    Watching {
        lines: BoxStream<'static, io::Result<String>>,
        started_at: Instant,
        deadline: Instant,
    },
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    event_type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl<K: ApiObject> Reflector<K> {
    pub(super) fn new(connection: ClientHandle, selector: Selector) -> Self {
        Self {
            connection,
            selector,
            phase: Phase::NeedsList,
            resource_version: String::new(),
            delay: Duration::ZERO,
            retry_backoff: RETRY_BACKOFF,
            forbidden_backoff: FORBIDDEN_BACKOFF,
            relist_backoff: RELIST_BACKOFF,
            last_page_at: None,
            last_error: String::new(),
            undecodable: UndecodableObjects::new(K::kind(&()).into_owned()),
            kind: PhantomData,
        }
    }

    /// After an error, the next call backs off and goes on.
    pub(super) async fn next(&mut self) -> Result<Event<K>, event::Error> {
        loop {
            if !self.delay.is_zero() {
                sleep(std::mem::take(&mut self.delay)).await;
            }
            match self.step().await {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => {}
                Err(error) => return Err(self.handle_error(&error)),
            }
        }
    }

    async fn step(&mut self) -> Result<Option<Event<K>>> {
        match &mut self.phase {
            Phase::NeedsList => {
                self.phase = Phase::Listing {
                    items: vec::IntoIter::default(),
                    continue_token: Some(String::new()),
                };
                self.undecodable.start_list();
                Ok(Some(Event::Init))
            }
            Phase::Listing {
                items,
                continue_token,
            } => {
                if let Some(item) = items.next() {
                    return self.decode(&item, Event::InitApply).map(Some);
                }
                if let Some(token) = continue_token.take() {
                    // Boxed, as is `start_watch`, to keep the future of an idle watch small.
                    Box::pin(self.fetch_page(token)).await?;
                    return Ok(None);
                }
                self.phase = Phase::NeedsWatch;
                self.undecodable.finish_list();
                Ok(Some(Event::InitDone))
            }
            Phase::NeedsWatch => {
                Box::pin(self.start_watch()).await?;
                Ok(None)
            }
            Phase::Watching {
                lines,
                started_at,
                deadline,
            } => {
                let line = tokio::select! {
                    line = timeout_at(*deadline, lines.next()) => line.ok().flatten(),
                    // The new client may be for another cluster, where our resource version means nothing.
                    () = self.connection.replaced() => {
                        self.phase = Phase::NeedsList;
                        return Ok(None);
                    }
                };
                let has_lasted = started_at.elapsed() >= MIN_WATCH_DURATION;
                if has_lasted {
                    self.reset_backoff();
                }
                match line {
                    Some(line) => self.handle_watch_event(&line.map_err(Error::ReadEvents)?),
                    None if has_lasted => {
                        self.phase = Phase::NeedsWatch;
                        Ok(None)
                    }
                    None => Err(Error::Service("the watch ended at once".into())),
                }
            }
        }
    }

    async fn api(&mut self) -> Api<K> {
        let client = self.connection.client_and_mark_seen().await;
        let api = Api::new(client, self.selector.namespace.as_deref());
        match self.selector.version {
            Some(version) => api.in_version(version),
            None => api,
        }
    }

    async fn fetch_page(&mut self, token: String) -> Result<()> {
        let params = ListParams {
            field_selector: self.selector.field_selector.clone(),
            label_selector: self.selector.label_selector.clone(),
            limit: Some(PAGE_SIZE),
            continue_token: Some(token),
            ..ListParams::default()
        };
        let page = self.api().await.page(&params).await?;
        self.last_page_at = Some(Instant::now());
        self.resource_version = page.metadata.resource_version.unwrap_or_default();
        self.phase = Phase::Listing {
            items: page.items.unwrap_or_default().into_iter(),
            continue_token: page.metadata.continue_.filter(|token| !token.is_empty()),
        };
        Ok(())
    }

    async fn start_watch(&mut self) -> Result<()> {
        let seconds = fastrand::u32(WATCH_TIMEOUT_SECONDS);
        let api = self.api().await;
        let query = self.watch_query(seconds);
        // The server compresses each watch event separately, and our decompressor would read only the first.
        let request = http::Request::get(format!("{}?{query}", api.requests.url_path))
            .header(ACCEPT_ENCODING, "identity")
            .body(Vec::new())
            .map_err(Error::HttpError)?;
        let body = with_request_timeout(api.client.request_stream(request)).await?;
        self.phase = Phase::Watching {
            lines: body.lines().boxed(),
            started_at: Instant::now(),
            deadline: Instant::now() + Duration::from_secs(seconds.into()) + WATCH_GRACE_PERIOD,
        };
        Ok(())
    }

    /// kube's `WatchParams` would refuse a timeout of five minutes or more.
    fn watch_query(&self, timeout_seconds: u32) -> String {
        let selectors = [
            ("fieldSelector", &self.selector.field_selector),
            ("labelSelector", &self.selector.label_selector),
        ];
        let selectors = selectors
            .into_iter()
            .filter_map(|(name, selector)| Some((name, selector.as_ref()?)));
        url::form_urlencoded::Serializer::new(String::new())
            .append_pair("watch", "true")
            .append_pair("timeoutSeconds", &timeout_seconds.to_string())
            .extend_pairs(selectors)
            .append_pair("allowWatchBookmarks", "true")
            .append_pair("resourceVersion", &self.resource_version)
            .finish()
    }

    fn handle_watch_event(&mut self, line: &str) -> Result<Option<Event<K>>> {
        let WatchEvent { event_type, object } =
            serde_json::from_str(line).map_err(Error::SerdeError)?;
        match event_type {
            "ADDED" | "MODIFIED" => self.decode(object, Event::Apply).map(Some),
            "DELETED" => {
                let identity = self.decode_identity(object)?;
                self.undecodable.remove(&identity);
                Ok(Some(Event::Delete(identity)))
            }
            "BOOKMARK" => {
                self.decode_identity(object)?;
                Ok(None)
            }
            _ => {
                let status: Status =
                    serde_json::from_str(object.get()).map_err(Error::SerdeError)?;
                Err(Error::Api(status.boxed()))
            }
        }
    }

    fn decode(&mut self, json: &RawValue, to_event: fn(K) -> Event<K>) -> Result<Event<K>> {
        match decode::object::<K>(json.get()) {
            Ok(object) => {
                self.update_resource_version(object.meta().resource_version.as_ref());
                self.undecodable.remove(object.meta());
                Ok(to_event(object))
            }
            Err(cause) => {
                let identity = self.decode_identity(json)?;
                self.undecodable.insert(&identity, &cause);
                Ok(Event::Undecodable(identity))
            }
        }
    }

    /// Decodes only the name, namespace, UID and resource version, which the API server guarantees to be valid.
    fn decode_identity(&mut self, json: &RawValue) -> Result<Box<ObjectMeta>> {
        #[derive(Deserialize)]
        struct Object {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity {
            name: Option<String>,
            namespace: Option<String>,
            uid: Option<String>,
            resource_version: Option<String>,
        }
        let Object { metadata } = serde_json::from_str(json.get()).map_err(Error::SerdeError)?;
        self.update_resource_version(metadata.resource_version.as_ref());
        Ok(Box::new(ObjectMeta {
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            ..ObjectMeta::default()
        }))
    }

    /// Does nothing during a list, because its items have older resource versions than the list itself.
    fn update_resource_version(&mut self, version: Option<&String>) {
        if let Phase::Watching { .. } = self.phase
            && let Some(version) = version
        {
            self.resource_version.clone_from(version);
        }
    }

    fn reset_backoff(&mut self) {
        self.retry_backoff.reset();
        self.forbidden_backoff.reset();
        self.last_error.clear();
    }

    /// Logs the error, and chooses whether to list or watch next, and after what delay.
    fn handle_error(&mut self, error: &Error) -> event::Error {
        self.delay = if status_code(error) == Some(StatusCode::FORBIDDEN.as_u16()) {
            self.forbidden_backoff.next_delay()
        } else {
            self.retry_backoff.next_delay()
        };
        if matches!(self.phase, Phase::Listing { .. }) || needs_relist(error) {
            self.phase = Phase::NeedsList;
            match self.last_page_at.take() {
                Some(time) if time.elapsed() < RELIST_RESET_PERIOD => {
                    self.delay = self.relist_backoff.next_delay();
                }
                Some(_) => self.relist_backoff.reset(),
                None => {}
            }
        } else {
            self.phase = Phase::NeedsWatch;
        }
        let kind = K::kind(&());
        let error = Causes(error).to_string();
        // Namespaced watches log at debug level: a node has hundreds, and their failures become pod events.
        if error == self.last_error || self.selector.namespace.is_some() {
            tracing::debug!(%kind, fields = self.selector.field_selector, error, "cannot watch; retrying");
        } else {
            tracing::warn!(%kind, error, "cannot watch; retrying");
        }
        self.last_error.clone_from(&error);
        event::Error::Request(error)
    }
}

/// Whether resuming the watch would fail in the same way, so that only a new list helps.
fn needs_relist(error: &Error) -> bool {
    match error {
        // Our resource version has been compacted away, or etcd was restored to an earlier one.
        Error::Api(status) => {
            status.code == StatusCode::GONE.as_u16()
                || status.message.contains("Too large resource version")
        }
        // A truncated line only means that the connection ended.
        Error::SerdeError(error) => !error.is_eof(),
        _ => false,
    }
}
