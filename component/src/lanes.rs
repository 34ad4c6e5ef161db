//! Spreads watches over connections. hyper keeps one for each server, and leaves a stream that is over the server's
//! limit waiting until another ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::error::Elapsed;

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
    is_new: Arc<Mutex<bool>>,
}

impl<C: Clone> Lanes<C> {
    pub(crate) fn new(new_client: impl Fn() -> C + Send + Sync + 'static) -> Self {
        Self {
            new_client: Box::new(new_client),
            lanes: Mutex::default(),
        }
    }

    /// Begins a stream on a client that has room. Its place is free again when the permit is dropped.
    pub(crate) async fn open<F: Future>(
        &self,
        begin: impl FnOnce(C) -> F,
    ) -> Result<(F::Output, OwnedSemaphorePermit), Elapsed> {
        let (lane, place) = self.take_place().await;
        let begun = tokio::time::timeout(PATIENCE, lane.open(begin)).await;
        Ok((begun.inspect_err(|_| place.semaphore().close())?, place))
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
                is_new: Arc::new(Mutex::new(true)),
            });
        }
    }
}

impl<C> Lane<C> {
    /// The first stream begins alone. Until hyper has a connection, each would make its own, and some keep them.
    async fn open<F: Future>(self, begin: impl FnOnce(C) -> F) -> F::Output {
        let mut is_new = self.is_new.lock().await;
        let _alone = std::mem::take(&mut *is_new).then_some(is_new);
        begin(self.client).await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    fn numbered() -> Lanes<usize> {
        let made = AtomicUsize::new(0);
        Lanes::new(move || made.fetch_add(1, Ordering::Relaxed))
    }

    async fn open(lanes: &Lanes<usize>) -> (usize, OwnedSemaphorePermit) {
        lanes.open(std::future::ready).await.unwrap()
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
    async fn the_first_stream_of_a_lane_begins_alone_and_the_others_together() {
        let (lanes, start) = (numbered(), tokio::time::Instant::now());
        let begin = async |_| {
            tokio::time::sleep(Duration::from_secs(1)).await;
            start.elapsed().as_secs()
        };
        let streams = futures::future::try_join_all((0..4).map(|_| lanes.open(begin)))
            .await
            .unwrap();
        assert_eq!(
            streams.iter().map(|(begun, _)| *begun).collect::<Vec<_>>(),
            [1, 2, 2, 2]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_does_not_begin_fails_and_its_retry_takes_another_lane() {
        let lanes = numbered();
        assert!(lanes.open(|_| std::future::pending::<()>()).await.is_err());
        assert_eq!(open(&lanes).await.0, 1);
    }
}
