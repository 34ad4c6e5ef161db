//! The pod lifecycle event generator (PLEG), which says whose status must be read again.
//!
//! The runtime's event stream reports a change at once. A periodic relist finds the changes that the stream missed.

mod event;
mod evented;
mod relist;

use std::sync::Arc;

use component::Tasks;
use tokio::sync::{mpsc, watch};

pub(crate) use self::event::{PlegEvent, RuntimePod, RuntimePods};
use self::relist::Relister;
use super::client::Runtime;

const EVENT_CHANNEL_CAPACITY: usize = 256;

/// The outputs of the PLEG.
pub(crate) struct Pleg {
    pub(crate) events: mpsc::Receiver<PlegEvent>,
    /// The result of the first relist, once it has succeeded.
    pub(crate) first_relist: watch::Receiver<Option<Arc<RuntimePods>>>,
    /// The message for the Node's Ready condition while the PLEG is not healthy.
    pub(crate) health_error: watch::Receiver<Option<String>>,
}

/// Starts the PLEG. Returns once the first relist has succeeded, or the PLEG has become unhealthy.
pub(crate) async fn start_pleg(tasks: &Tasks, runtime: Runtime) -> Pleg {
    let (events, event_receiver) = mpsc::channel(EVENT_CHANNEL_CAPACITY);
    let first_relist = watch::Sender::default();
    let health_error = watch::Sender::default();
    let is_streaming = watch::Sender::new(true);
    let mut pleg = Pleg {
        events: event_receiver,
        first_relist: first_relist.subscribe(),
        health_error: health_error.subscribe(),
    };
    let relister = Relister::new(runtime.clone(), events.clone(), health_error);
    tasks.spawn(
        "runtime-listing",
        relister.run(first_relist, is_streaming.subscribe()),
    );
    tasks.spawn(
        "runtime-events",
        evented::run(runtime, events, is_streaming),
    );
    tokio::select! {
        _ = pleg.first_relist.wait_for(Option::is_some) => {}
        _ = pleg.health_error.wait_for(Option::is_some) => {}
    }
    pleg
}
