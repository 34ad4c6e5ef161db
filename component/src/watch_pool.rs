//! Spreads watches over several HTTP/2 connections. A hyper client has one connection for each server, and a stream
//! beyond the server's limit would wait until another ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tower::BoxError;

/// The API server's default limit is 100.
const MAX_STREAMS_PER_CONNECTION: usize = 90;
/// Enough for most nodes, and so few that requests have room even where a proxy allows far fewer streams.
const MAX_STREAMS_BESIDE_REQUESTS: usize = 20;
/// A watch that takes longer to start may have hit a lower stream limit, so its client gets no more watches.
const WATCH_START_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct WatchPool<C> {
    new_client: Box<dyn Fn() -> C + Send + Sync>,
    clients: Mutex<Vec<PooledClient<C>>>,
}

#[derive(Clone)]
struct PooledClient<C> {
    client: C,
    streams: Arc<Semaphore>,
    /// Cleared when a stream ends, because the connection may have broken, and set when another starts.
    is_connected: Arc<AtomicBool>,
    /// Held by the stream that is opening the connection.
    connecting: Arc<Mutex<()>>,
}

/// Counts against the stream limit of one client until it is dropped.
pub(crate) struct StreamPermit {
    permit: OwnedSemaphorePermit,
    is_connected: Arc<AtomicBool>,
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.is_connected.store(false, Ordering::Relaxed);
    }
}

impl<C: Clone> WatchPool<C> {
    /// The first watches go to `of_requests`.
    pub(crate) fn new(of_requests: C, new_client: impl Fn() -> C + Send + Sync + 'static) -> Self {
        let shared = PooledClient::new(of_requests, MAX_STREAMS_BESIDE_REQUESTS);
        Self {
            new_client: Box::new(new_client),
            clients: Mutex::new(vec![shared]),
        }
    }

    /// Starts a stream on a client that is below its stream limit.
    pub(crate) async fn open<T, E: Into<BoxError>, F: Future<Output = Result<T, E>>>(
        &self,
        start_stream: impl FnOnce(C) -> F,
    ) -> Result<(T, StreamPermit), BoxError> {
        let (pooled, permit) = self.acquire().await;
        let stream_permit = StreamPermit {
            permit,
            is_connected: pooled.is_connected.clone(),
        };
        let started = tokio::time::timeout(WATCH_START_TIMEOUT, pooled.open(start_stream)).await;
        let started = started.inspect_err(|_| stream_permit.permit.semaphore().close())?;
        Ok((started.map_err(Into::into)?, stream_permit))
    }

    async fn acquire(&self) -> (PooledClient<C>, OwnedSemaphorePermit) {
        let mut clients = self.clients.lock().await;
        clients.retain(|pooled| !pooled.streams.is_closed());
        loop {
            for pooled in clients.iter() {
                if let Ok(permit) = pooled.streams.clone().try_acquire_owned() {
                    return (pooled.clone(), permit);
                }
            }
            clients.push(PooledClient::new(
                (self.new_client)(),
                MAX_STREAMS_PER_CONNECTION,
            ));
        }
    }
}

impl<C> PooledClient<C> {
    fn new(client: C, max_streams: usize) -> Self {
        Self {
            client,
            streams: Arc::new(Semaphore::new(max_streams)),
            is_connected: Arc::default(),
            connecting: Arc::default(),
        }
    }

    /// While the client is not connected, streams start one at a time. Otherwise each would open its own connection.
    async fn open<T, E, F: Future<Output = Result<T, E>>>(
        self,
        start_stream: impl FnOnce(C) -> F,
    ) -> Result<T, E> {
        let connecting = self.connecting.lock().await;
        let _held_until_connected =
            (!self.is_connected.load(Ordering::Relaxed)).then_some(connecting);
        let started = start_stream(self.client).await;
        self.is_connected.store(started.is_ok(), Ordering::Relaxed);
        started
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    fn numbered_clients() -> WatchPool<usize> {
        let created = AtomicUsize::new(1);
        WatchPool::new(0, move || created.fetch_add(1, Ordering::Relaxed))
    }

    async fn open(pool: &WatchPool<usize>) -> (usize, StreamPermit) {
        pool.open(async |client| Ok::<_, BoxError>(client))
            .await
            .unwrap()
    }

    #[tokio::test]
    async fn a_client_is_added_when_all_are_full_and_one_with_room_is_reused() {
        let pool = numbered_clients();
        let mut streams = Vec::new();
        for (client, room) in [
            (0, MAX_STREAMS_BESIDE_REQUESTS),
            (1, MAX_STREAMS_PER_CONNECTION),
        ] {
            let opened = futures::future::join_all((0..room).map(|_| open(&pool))).await;
            assert!(opened.iter().all(|(used, _)| *used == client));
            streams.extend(opened);
        }
        assert_eq!(open(&pool).await.0, 2);
        streams.pop();
        assert_eq!(open(&pool).await.0, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_stream_of_a_connection_starts_alone_and_the_others_together() {
        let pool = numbered_clients();
        let start = tokio::time::Instant::now();
        let start_stream = async |_| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok::<_, BoxError>(start.elapsed().as_secs())
        };
        // All streams end between the rounds, as when their connection breaks.
        for expected in [[1, 2, 2, 2], [3, 4, 4, 4]] {
            let streams = futures::future::try_join_all((0..4).map(|_| pool.open(start_stream)));
            let streams = streams.await.unwrap();
            let times: Vec<_> = streams.iter().map(|(started, _)| *started).collect();
            assert_eq!(times, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_does_not_start_times_out_and_its_retry_uses_another_client() {
        let pool = numbered_clients();
        assert!(
            pool.open(|_| std::future::pending::<Result<(), BoxError>>())
                .await
                .is_err()
        );
        assert_eq!(open(&pool).await.0, 1);
    }
}
