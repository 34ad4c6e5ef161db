//! Passes on the runtime's events, where it has a stream of them.

use std::pin::pin;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::{News, Runtime, cri};

/// A runtime with no stream says so within this time: by an error, or by ending it with OK as CRI-O does.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
const RECONNECT_DELAY: Duration = Duration::from_millis(200);
/// Such a runtime is asked again now and then, since it may be upgraded under us.
const RETRY_PERIOD_WITHOUT_STREAM: Duration = Duration::from_secs(60);

/// `is_streaming` tells the listings how often they are needed.
pub(super) async fn follow(
    runtime: Runtime,
    news: mpsc::Sender<News>,
    is_streaming: watch::Sender<bool>,
) {
    let set_streaming =
        |new| is_streaming.send_if_modified(|old| std::mem::replace(old, new) != new);
    loop {
        let mut stream = pin!(forward(&runtime, &news));
        let (outcome, has_broken) = match timeout(REFUSAL_TIME, &mut stream).await {
            Ok(outcome) => {
                let is_unreachable = |status: &Status| status.code() == Code::Unavailable;
                let has_broken = outcome.as_ref().is_err_and(is_unreachable);
                (outcome, has_broken)
            }
            Err(_) => {
                set_streaming(true);
                (stream.await, true)
            }
        };
        set_streaming(false);
        tracing::debug!(?outcome, "no events from the runtime");
        if has_broken {
            runtime.disconnections.notify_one();
            sleep(RECONNECT_DELAY).await;
        } else {
            sleep(RETRY_PERIOD_WITHOUT_STREAM).await;
        }
    }
}

async fn forward(runtime: &Runtime, news: &mpsc::Sender<News>) -> Result<(), Status> {
    let mut events = runtime.container_events().await?;
    while let Some(event) = events.try_next().await? {
        // Whoever creates a container goes on to start it, which is the news.
        let is_news =
            event.container_event_type() != cri::ContainerEventType::ContainerCreatedEvent;
        let pod = event
            .pod_sandbox_status
            .and_then(|sandbox| sandbox.metadata);
        if let Some(pod) = pod.filter(|_| is_news) {
            news.send(News::Changed(pod.uid)).await.ok();
        }
    }
    Ok(())
}
