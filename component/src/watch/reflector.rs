//! Lists objects and then watches them, as client-go's reflector does.
//!
//! kube's watcher fails a whole list for one object, and neither bounds a list nor pauses before the next.

use std::marker::PhantomData;
use std::time::Duration;
use std::{io, vec};

use futures::stream::BoxStream;
use futures::{AsyncBufReadExt, StreamExt};
use http::HeaderValue;
use kube::api::{ListParams, ObjectMeta, WatchParams};
use kube::core::Status;
use kube::{Error, Result};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};

use super::unreadable::UnreadableObjects;
use super::{Event, Selection};
use crate::api::{Api, Kind, bounded, status_code};
use crate::{Backoff, Causes, Connection, decode};

const PAGE_SIZE: u32 = 500;
/// The server is asked to end a watch within this range of seconds, so that a node's watches do not all end together.
const WATCH_SECONDS: std::ops::Range<u32> = 240..290;
/// A watch that the server has not ended so long after that is taken for cut off.
const WATCH_GRACE: Duration = Duration::from_secs(10);
/// A watch that ends sooner counts as a failure.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// The node authorizer learns of a new pod a moment after we do, and refuses its objects until then.
const REFUSAL_RETRIES: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(5));
/// A list is dear for the server, so one that is needed within [`STEADY_PERIOD`] of the last waits ever longer.
const RELISTS: Backoff = Backoff::new(Duration::from_millis(800), Duration::from_secs(30));
const STEADY_PERIOD: Duration = Duration::from_secs(30);

pub(super) struct Reflector<K> {
    connection: Connection,
    selection: Selection,
    phase: Phase,
    /// The resource version that a watch resumes from.
    version: String,
    /// What to wait before the next step.
    pause: Duration,
    retries: Backoff,
    refusal_retries: Backoff,
    relists: Backoff,
    last_page_at: Option<Instant>,
    last_error: String,
    unreadable: UnreadableObjects,
    kind: PhantomData<fn() -> K>,
}

enum Phase {
    Unlisted,
    Listing {
        items: vec::IntoIter<Box<RawValue>>,
        /// The token for the next page, which is empty for the first. None on the last page.
        next_page: Option<String>,
    },
    Listed,
    Watching {
        lines: BoxStream<'static, io::Result<String>>,
        began_at: Instant,
        deadline: Instant,
    },
}

#[derive(Deserialize)]
struct WatchEvent<'a> {
    #[serde(rename = "type")]
    change: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl<K: Kind> Reflector<K> {
    pub(super) fn new(connection: Connection, selection: Selection) -> Self {
        Self {
            connection,
            selection,
            phase: Phase::Unlisted,
            version: String::new(),
            pause: Duration::ZERO,
            retries: RETRIES,
            refusal_retries: REFUSAL_RETRIES,
            relists: RELISTS,
            last_page_at: None,
            last_error: String::new(),
            unreadable: UnreadableObjects::new(K::kind(&()).into_owned()),
            kind: PhantomData,
        }
    }

    /// After an error, the next call backs off and goes on.
    pub(super) async fn next(&mut self) -> Result<Event<K>, String> {
        loop {
            if !self.pause.is_zero() {
                sleep(std::mem::take(&mut self.pause)).await;
            }
            match self.step().await {
                Ok(Some(event)) => return Ok(event),
                Ok(None) => {}
                Err(error) => return Err(self.failed(&error)),
            }
        }
    }

    async fn step(&mut self) -> Result<Option<Event<K>>> {
        match &mut self.phase {
            Phase::Unlisted => {
                self.phase = Phase::Listing {
                    items: vec::IntoIter::default(),
                    next_page: Some(String::new()),
                };
                self.unreadable.list_begins();
                Ok(Some(Event::Init))
            }
            Phase::Listing { items, next_page } => {
                if let Some(item) = items.next() {
                    return self.decode(&item, Event::InitApply).map(Some);
                }
                if let Some(token) = next_page.take() {
                    // Boxed, as is `begin_watch`, since a watch at rest should be small.
                    return Box::pin(self.fetch_page(token)).await.map(|()| None);
                }
                self.phase = Phase::Listed;
                self.unreadable.list_ends();
                Ok(Some(Event::InitDone))
            }
            Phase::Listed => Box::pin(self.begin_watch()).await.map(|()| None),
            Phase::Watching {
                lines,
                began_at,
                deadline,
            } => {
                let line = tokio::select! {
                    line = timeout_at(*deadline, lines.next()) => line.ok().flatten(),
                    // The new client may be another cluster's, whose versions are not ours.
                    () = self.connection.replaced() => {
                        self.phase = Phase::Unlisted;
                        return Ok(None);
                    }
                };
                let has_lasted = began_at.elapsed() >= SHORTEST_WATCH;
                if has_lasted {
                    self.recovered();
                }
                match line {
                    Some(line) => self.take_line(&line.map_err(Error::ReadEvents)?),
                    None if has_lasted => {
                        self.phase = Phase::Listed;
                        Ok(None)
                    }
                    None => Err(Error::Service("the watch ended at once".into())),
                }
            }
        }
    }

    async fn api(&mut self) -> Api<K> {
        let client = self.connection.client_and_mark_seen().await;
        Api::new(client, self.selection.namespace.as_deref())
    }

    async fn fetch_page(&mut self, token: String) -> Result<()> {
        let wanted = ListParams {
            field_selector: self.selection.fields.clone(),
            label_selector: self.selection.labels.clone(),
            limit: Some(PAGE_SIZE),
            continue_token: Some(token),
            ..ListParams::default()
        };
        let page = self.api().await.page(&wanted).await?;
        self.last_page_at = Some(Instant::now());
        self.version = page.metadata.resource_version.unwrap_or_default();
        self.phase = Phase::Listing {
            items: page.items.unwrap_or_default().into_iter(),
            next_page: page.metadata.continue_.filter(|token| !token.is_empty()),
        };
        Ok(())
    }

    async fn begin_watch(&mut self) -> Result<()> {
        let seconds = fastrand::u32(WATCH_SECONDS);
        let wanted = WatchParams {
            field_selector: self.selection.fields.clone(),
            label_selector: self.selection.labels.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let api = self.api().await;
        let request = api.requests.watch(&wanted, &self.version);
        let mut request = request.map_err(Error::BuildRequest)?;
        // A server that compresses a watch does so event by event, and our decompressor reads only the first.
        request.headers_mut().insert(
            http::header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        let body = bounded(api.client.request_stream(request)).await?;
        self.phase = Phase::Watching {
            lines: body.lines().boxed(),
            began_at: Instant::now(),
            deadline: Instant::now() + Duration::from_secs(seconds.into()) + WATCH_GRACE,
        };
        Ok(())
    }

    fn take_line(&mut self, line: &str) -> Result<Option<Event<K>>> {
        let WatchEvent { change, object } =
            serde_json::from_str(line).map_err(Error::SerdeError)?;
        match change {
            "ADDED" | "MODIFIED" => self.decode(object, Event::Apply).map(Some),
            "DELETED" => {
                let identity = self.identify(object)?;
                self.unreadable.remove(&identity);
                Ok(Some(Event::Delete(identity)))
            }
            "BOOKMARK" => self.identify(object).map(|_| None),
            _ => {
                let status: Status =
                    serde_json::from_str(object.get()).map_err(Error::SerdeError)?;
                Err(Error::Api(status.boxed()))
            }
        }
    }

    fn decode(&mut self, json: &RawValue, event: fn(K) -> Event<K>) -> Result<Event<K>> {
        match decode::object::<K>(json.get()) {
            Ok(object) => {
                self.advance_to(object.meta().resource_version.as_ref());
                self.unreadable.remove(object.meta());
                Ok(event(object))
            }
            Err(cause) => {
                let identity = self.identify(json)?;
                self.unreadable.insert(&identity, &cause);
                Ok(Event::Unreadable(identity))
            }
        }
    }

    /// Reads no more of an object than the API server itself has written.
    fn identify(&mut self, json: &RawValue) -> Result<Box<ObjectMeta>> {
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
        self.advance_to(metadata.resource_version.as_ref());
        Ok(Box::new(ObjectMeta {
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            ..ObjectMeta::default()
        }))
    }

    /// The objects of a list are older than the list.
    fn advance_to(&mut self, version: Option<&String>) {
        if let (Phase::Watching { .. }, Some(version)) = (&self.phase, version) {
            self.version.clone_from(version);
        }
    }

    fn recovered(&mut self) {
        self.retries.reset();
        self.refusal_retries.reset();
        self.last_error.clear();
    }

    /// Chooses where to go on and when, and returns the cause in words.
    fn failed(&mut self, error: &Error) -> String {
        self.pause = match status_code(error) {
            Some(403) => self.refusal_retries.next_pause(),
            _ => self.retries.next_pause(),
        };
        if matches!(self.phase, Phase::Listing { .. }) || needs_list(error) {
            self.phase = Phase::Unlisted;
            match self.last_page_at.take() {
                Some(time) if time.elapsed() < STEADY_PERIOD => {
                    self.pause = self.relists.next_pause();
                }
                Some(_) => self.relists.reset(),
                None => {}
            }
        } else {
            self.phase = Phase::Listed;
        }
        let (kind, error) = (K::kind(&()), Causes(error).to_string());
        // A node has hundreds of watches within namespaces, and their pods get events.
        if error == self.last_error || self.selection.namespace.is_some() {
            tracing::debug!(%kind, fields = self.selection.fields, error, "cannot watch; retrying");
        } else {
            tracing::warn!(%kind, error, "cannot watch; retrying");
        }
        self.last_error.clone_from(&error);
        error
    }
}

/// Whether a watch that resumed would only fail in the same way.
fn needs_list(error: &Error) -> bool {
    match error {
        // The server's history no longer reaches back to our version, or has been restored to before it.
        Error::Api(status) => {
            status.code == 410 || status.message.contains("Too large resource version")
        }
        // A line that merely breaks off was cut by the connection's end.
        Error::SerdeError(error) => !error.is_eof(),
        _ => false,
    }
}
