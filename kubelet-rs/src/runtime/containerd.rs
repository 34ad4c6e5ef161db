//! The two calls to containerd's own API that have no equivalent in CRI.

use std::time::Duration;

pub(super) use containerd_client::services::v1::Status as ContentStatus;
use containerd_client::services::v1::content_client::ContentClient;
use containerd_client::services::v1::tasks_client::TasksClient;
use containerd_client::services::v1::{DeleteTaskRequest, ListStatusesRequest};
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::grpc;

const LIST_TIMEOUT: Duration = Duration::from_secs(2);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);
/// The containerd namespace that holds everything created through CRI.
const CRI_NAMESPACE: &str = "k8s.io";

/// The status of each layer that is being written to the content store.
pub(super) async fn list_content_statuses(channel: Channel) -> Result<Vec<ContentStatus>, Status> {
    let mut client = ContentClient::new(channel);
    let response = grpc::with_timeout(LIST_TIMEOUT, ListStatusesRequest::default(), |request| {
        client.list_statuses(in_cri_namespace(request))
    })
    .await?;
    Ok(response.statuses)
}

pub(super) async fn delete_task(channel: Channel, container_id: String) -> Result<(), Status> {
    let mut client = TasksClient::new(channel);
    grpc::with_timeout(
        DELETE_TIMEOUT,
        DeleteTaskRequest { container_id },
        |request| client.delete(in_cri_namespace(request)),
    )
    .await?;
    Ok(())
}

fn in_cri_namespace<T>(mut request: Request<T>) -> Request<T> {
    let namespace = MetadataValue::from_static(CRI_NAMESPACE);
    request
        .metadata_mut()
        .insert("containerd-namespace", namespace);
    request
}
