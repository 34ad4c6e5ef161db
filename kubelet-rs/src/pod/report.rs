//! Sends one pod's status to the API server: only the latest, only what differs, and until it is there.

use std::sync::Arc;
use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, Connection};
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Context, status};
use crate::recovery;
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

/// Its task ends with it.
pub(super) struct Reporter {
    reports: watch::Sender<Option<Report>>,
    _task: AbortOnDropHandle<()>,
}

impl Reporter {
    pub(super) fn spawn(context: &Context, uid: &str) -> Self {
        let (reports, receiver) = watch::channel(None);
        let (connection, uid) = (context.connection.clone(), uid.to_owned());
        let task = context.tasks.spawn_finite("pod-status", async move {
            recovery::until_done(&uid, || send_reports(connection.clone(), receiver.clone())).await;
        });
        Self {
            reports,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// None while the pod has no object in the API.
    pub(super) fn send(&self, report: Option<Report>) {
        self.reports.send_replace(report);
    }
}

async fn send_reports(connection: Connection, mut reports: watch::Receiver<Option<Report>>) {
    // The answer to our last patch, which is newer than the watch for a moment, and the status that it was for.
    let mut last: Option<(Arc<Pod>, Arc<Pod>)> = None;
    // The UID of the object that a DELETE has succeeded on. A finalizer may hold it still.
    let mut deleted = None;
    let mut backoff = RETRIES;
    loop {
        let report = reports.borrow_and_update().clone();
        let outcome = match report {
            Some(report) => Box::pin(send(&connection, &report, &mut last, &mut deleted))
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
    deleted: &mut Option<String>,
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
        let answer = api.patch_status(published.pod_name(), &patch).await?;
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
    if *then_delete && *deleted != published.metadata.uid {
        delete_now(&api, published).await?;
        deleted.clone_from(&published.metadata.uid);
    }
    Ok(())
}

fn version(pod: &Pod) -> Option<u128> {
    pod.metadata.resource_version.as_ref()?.parse().ok()
}
