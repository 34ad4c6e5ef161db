//! Sends one pod's status to the API server: only the latest, only what differs, and until it is there.

use std::sync::Arc;
use std::time::Duration;

use component::connection::{bounded, status_code};
use component::{Backoff, Causes, Connection};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, Patch, PatchParams};
use tokio::sync::watch;

use super::status;
use crate::sources::api::delete_now;
use crate::spec::PodExt;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

#[derive(Clone)]
pub(super) struct Report {
    /// The object in the API as last seen: the pod itself, or a static pod's mirror.
    pub(super) published: Arc<Pod>,
    /// The pod with the status that it should have.
    pub(super) wanted: Arc<Pod>,
    /// Nothing of the pod is in use any more, so the object goes once it has that status.
    pub(super) then_delete: bool,
}

pub(super) async fn send_reports(
    connection: Connection,
    mut reports: watch::Receiver<Option<Report>>,
) {
    // The answer to our last patch, which is newer than the watch for a moment, and the status that it was for.
    let mut last: Option<(Arc<Pod>, Arc<Pod>)> = None;
    let mut backoff = RETRIES;
    loop {
        let report = reports.borrow_and_update().clone();
        let outcome = match report {
            Some(report) => Box::pin(send(&connection, &report, &mut last))
                .await
                .map_err(|error| (report, error)),
            None => Ok(()),
        };
        match outcome {
            // The object is gone, or is another pod's by now. The watch will say so.
            Err((report, error)) if status_code(&error) != Some(404) => {
                tracing::info!(pod = report.wanted.log_name(), error = %Causes(&error), "cannot report a pod's status");
                backoff.wait().await;
            }
            _ if reports.changed().await.is_err() => return,
            _ => backoff.reset(),
        }
    }
}

async fn send(
    connection: &Connection,
    report: &Report,
    last: &mut Option<(Arc<Pod>, Arc<Pod>)>,
) -> kube::Result<()> {
    let Report {
        published,
        wanted,
        then_delete,
    } = report;
    let api = Api::<Pod>::namespaced(connection.client().await, published.pod_namespace());
    last.take_if(|(answer, _)| {
        answer.pod_uid() != published.pod_uid() || version(answer) < version(published)
    });
    last.take_if(|(answer, _)| {
        version(answer) == version(published) && published.status == wanted.status
    });
    let base = last.as_ref().map_or(published, |(answer, _)| answer);
    // The API server may store a status a little differently, which must not make us send it for ever.
    let was_sent = last
        .as_ref()
        .is_some_and(|(_, sent)| sent.status == wanted.status);
    if let Some(patch) =
        status::patch(base.pod_uid(), base.pod_status(), wanted.pod_status()).filter(|_| !was_sent)
    {
        let answer = bounded(api.patch_status(
            published.pod_name(),
            &PatchParams::default(),
            &Patch::Strategic(patch),
        ))
        .await?;
        let metadata = kube::api::ObjectMeta {
            managed_fields: None,
            ..answer.metadata
        };
        *last = Some((
            Arc::new(Pod {
                metadata,
                status: answer.status,
                spec: None,
            }),
            wanted.clone(),
        ));
    }
    if *then_delete {
        delete_now(&api, published).await?;
    }
    Ok(())
}

fn version(pod: &Pod) -> Option<u128> {
    pod.metadata.resource_version.as_ref()?.parse().ok()
}
