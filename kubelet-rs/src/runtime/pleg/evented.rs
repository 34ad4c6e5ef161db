//! Forwards the events of `GetContainerEvents`, if the runtime supports it. Upstream's evented PLEG.

use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::event::PlegEvent;
use crate::runtime::client::Runtime;
use crate::runtime::cri;

/// A stream that stays open this long is taken to work. A runtime without support ends it sooner: with an error, or
/// with OK as CRI-O does.
const SUPPORT_CHECK_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// A runtime without support is asked again, since it may be upgraded while the kubelet runs.
const UNSUPPORTED_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Keeps `is_streaming` up to date, from which the relist period follows.
pub(super) async fn run(
    runtime: Runtime,
    events: mpsc::Sender<PlegEvent>,
    is_streaming: watch::Sender<bool>,
) {
    let set_streaming =
        |new| is_streaming.send_if_modified(|old| std::mem::replace(old, new) != new);
    let is_unavailable = |status: &Status| status.code() == Code::Unavailable;
    loop {
        let mut stream = pin!(forward(&runtime, &events));
        let is_disconnected;
        let outcome = match timeout(SUPPORT_CHECK_TIMEOUT, &mut stream).await {
            Ok(outcome) => {
                is_disconnected = outcome.as_ref().is_err_and(is_unavailable);
                outcome
            }
            Err(_still_open) => {
                set_streaming(true);
                // A stream that worked ends only when the runtime goes away.
                is_disconnected = true;
                stream.await
            }
        };
        set_streaming(false);
        tracing::debug!(?outcome, "no events from the runtime");
        if is_disconnected {
            runtime.disconnected.notify_one();
            sleep(RECONNECT_DELAY).await;
        } else {
            sleep(UNSUPPORTED_RETRY_DELAY).await;
        }
    }
}

async fn forward(runtime: &Runtime, events: &mpsc::Sender<PlegEvent>) -> Result<(), Status> {
    let mut stream = runtime.container_events().await?;
    while let Some(event) = stream.try_next().await? {
        // A container is started right after it is created, and the start has an event of its own.
        if event.container_event_type() == cri::ContainerEventType::ContainerCreatedEvent {
            continue;
        }
        if let Some(pod) = event
            .pod_sandbox_status
            .and_then(|sandbox| sandbox.metadata)
        {
            events
                .send(PlegEvent::PodChanged(pod.uid.into()))
                .await
                .ok();
        }
    }
    Ok(())
}
