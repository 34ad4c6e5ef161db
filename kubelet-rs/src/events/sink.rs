//! Sends events to the API server.

use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, ClientHandle};
use http::StatusCode;
use k8s_openapi::api::core::v1::Event;
use tokio::sync::mpsc;

use super::correlator::Correlator;
use super::report::{Report, pod_name};
use crate::rate_limiter::RateLimiter;

const MAX_ATTEMPTS: u32 = 12;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));

pub(super) async fn run(
    connection: ClientHandle,
    mut correlator: Correlator,
    mut reports: mpsc::Receiver<Report>,
    rate_limiter: RateLimiter,
) {
    while let Some(report) = reports.recv().await {
        let Some(event) = correlator.correlate(report) else {
            continue;
        };
        send_with_retries(&connection, &event).await;
        rate_limiter.acquire().await;
    }
}

/// Retries only connection errors and server errors.
async fn send_with_retries(connection: &ClientHandle, event: &Event) {
    let mut backoff = RETRY_BACKOFF;
    for _ in 0..MAX_ATTEMPTS {
        let Err(error) = send(connection.client().await, event).await else {
            return;
        };
        let pod = pod_name(&event.involved_object);
        tracing::debug!(error = %Causes(&error), pod, "cannot send an event");
        if status_code(&error).is_some_and(|code| code < StatusCode::INTERNAL_SERVER_ERROR.as_u16())
        {
            return;
        }
        backoff.wait().await;
    }
}

/// Patches the Event of a repeat, and creates it if it is new or has expired.
async fn send(client: kube::Client, event: &Event) -> kube::Result<()> {
    let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
    let api = Api::<Event>::namespaced(client, namespace);
    if event.count > Some(1) {
        let patch = serde_json::json!({
            "count": event.count,
            "lastTimestamp": event.last_timestamp,
            "message": event.message,
        });
        let name = event.metadata.name.as_deref().unwrap_or_default();
        match api.patch(name, &patch).await {
            Err(error) if status_code(&error) == Some(StatusCode::NOT_FOUND.as_u16()) => {}
            outcome => return outcome,
        }
    }
    api.create(event).await?;
    Ok(())
}
