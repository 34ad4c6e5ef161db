//! Spreads watches over connections. hyper keeps one for each server, and leaves a stream that is over the server's
//! limit waiting until another ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tower::BoxError;

/// The API server allows 100 unless told otherwise.
const STREAMS: usize = 90;
/// A watch that has not begun by then may have met a lower limit, so its lane takes no more.
const PATIENCE: Duration = Duration::from_secs(15);

pub(crate) struct Lanes<C> {
    new_client: Box<dyn Fn() -> C + Send + Sync>,
    lanes: Mutex<Vec<Lane<C>>>,
}

#[derive(Clone)]
struct Lane<C> {
    client: C,
    places: Arc<Semaphore>,
    /// False from the end of a stream, which may have been the connection's, until another has begun.
    is_connected: Arc<AtomicBool>,
    connecting: Arc<Mutex<()>>,
}

/// A stream's place in its lane, which is free again when this is dropped.
pub(crate) struct Place {
    permit: OwnedSemaphorePermit,
    is_connected: Arc<AtomicBool>,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.is_connected.store(false, Ordering::Relaxed);
    }
}

impl<C: Clone> Lanes<C> {
    pub(crate) fn new(new_client: impl Fn() -> C + Send + Sync + 'static) -> Self {
        Self {
            new_client: Box::new(new_client),
            lanes: Mutex::default(),
        }
    }

    /// Begins a stream on a client that has room.
    pub(crate) async fn open<T, E: Into<BoxError>, F: Future<Output = Result<T, E>>>(
        &self,
        begin: impl FnOnce(C) -> F,
    ) -> Result<(T, Place), BoxError> {
        let (lane, permit) = self.take_place().await;
        let place = Place {
            permit,
            is_connected: lane.is_connected.clone(),
        };
        let begun = tokio::time::timeout(PATIENCE, lane.open(begin)).await;
        let begun = begun.inspect_err(|_| place.permit.semaphore().close())?;
        Ok((begun.map_err(Into::into)?, place))
    }

    async fn take_place(&self) -> (Lane<C>, OwnedSemaphorePermit) {
        let mut lanes = self.lanes.lock().await;
        lanes.retain(|lane| !lane.places.is_closed());
        loop {
            for lane in lanes.iter() {
                if let Ok(place) = lane.places.clone().try_acquire_owned() {
                    return (lane.clone(), place);
                }
            }
            let (client, places) = ((self.new_client)(), Arc::new(Semaphore::new(STREAMS)));
            lanes.push(Lane {
                client,
                places,
                is_connected: Arc::default(),
                connecting: Arc::default(),
            });
        }
    }
}

impl<C> Lane<C> {
    /// Until hyper has a connection, each stream would make its own, so they begin one at a time.
    async fn open<T, E, F: Future<Output = Result<T, E>>>(
        self,
        begin: impl FnOnce(C) -> F,
    ) -> Result<T, E> {
        let turn = self.connecting.lock().await;
        let _alone = (!self.is_connected.load(Ordering::Relaxed)).then_some(turn);
        let begun = begin(self.client).await;
        self.is_connected.store(begun.is_ok(), Ordering::Relaxed);
        begun
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    fn numbered() -> Lanes<usize> {
        let made = AtomicUsize::new(0);
        Lanes::new(move || made.fetch_add(1, Ordering::Relaxed))
    }

    async fn open(lanes: &Lanes<usize>) -> (usize, Place) {
        lanes
            .open(async |lane| Ok::<_, BoxError>(lane))
            .await
            .unwrap()
    }

    #[tokio::test]
    async fn a_full_lane_gets_a_neighbour_and_is_used_again_when_it_has_room() {
        let lanes = numbered();
        let mut streams = futures::future::join_all((0..STREAMS).map(|_| open(&lanes))).await;
        assert!(streams.iter().all(|(lane, _)| *lane == 0));
        assert_eq!(open(&lanes).await.0, 1);
        streams.pop();
        assert_eq!(open(&lanes).await.0, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_stream_of_a_connection_begins_alone_and_the_others_together() {
        let (lanes, start) = (numbered(), tokio::time::Instant::now());
        let begin = async |_| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok::<_, BoxError>(start.elapsed().as_secs())
        };
        // All streams end between the rounds, as when their connection breaks.
        for expected in [[1, 2, 2, 2], [3, 4, 4, 4]] {
            let streams = futures::future::try_join_all((0..4).map(|_| lanes.open(begin)));
            let streams = streams.await.unwrap();
            let times: Vec<_> = streams.iter().map(|(begun, _)| *begun).collect();
            assert_eq!(times, expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_does_not_begin_fails_and_its_retry_takes_another_lane() {
        let lanes = numbered();
        assert!(
            lanes
                .open(|_| std::future::pending::<Result<(), BoxError>>())
                .await
                .is_err()
        );
        assert_eq!(open(&lanes).await.0, 1);
    }
}
