//! The two calls to containerd's own API, for which CRI has none.

use std::time::Duration;

use prost::Message;
use tonic::metadata::MetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status};

use crate::grpc;

const LIST_TIMEOUT: Duration = Duration::from_secs(2);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Message)]
struct Downloads {
    #[prost(message, repeated, tag = "1")]
    layers: Vec<Download>,
}

/// One layer, in bytes.
#[derive(Clone, Message)]
pub(crate) struct Download {
    #[prost(int64, tag = "4")]
    pub(super) done: i64,
    #[prost(int64, tag = "5")]
    pub(super) size: i64,
}

#[derive(Clone, Message)]
struct DeleteTask {
    #[prost(string, tag = "1")]
    container_id: String,
}

pub(super) async fn list_downloads(channel: &Channel) -> Result<Vec<Download>, Status> {
    let method = "/containerd.services.content.v1.Content/ListStatuses".to_owned();
    let Downloads { layers } = grpc::call(channel, method, for_cri(()), LIST_TIMEOUT).await?;
    Ok(layers)
}

pub(super) async fn delete_task(channel: &Channel, container_id: String) -> Result<(), Status> {
    let method = "/containerd.services.tasks.v1.Tasks/Delete".to_owned();
    let request = for_cri(DeleteTask { container_id });
    grpc::call(channel, method, request, DELETE_TIMEOUT).await
}

/// containerd keeps all that it holds for CRI in one namespace.
fn for_cri<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    let namespace = MetadataValue::from_static("k8s.io");
    request
        .metadata_mut()
        .insert("containerd-namespace", namespace);
    request
}
