//! A start whose caller dies at the wrong moment leaves containerd with a task that no CRI call removes, and that keeps
//! its container from being removed. containerd's own API can delete it.

use std::time::Duration;

use tonic::Status;

use super::Runtime;
use super::client::to_containerd;
use crate::grpc;

#[derive(Clone, prost::Message)]
struct DeleteTask {
    #[prost(string, tag = "1")]
    container_id: String,
}

impl Runtime {
    /// containerd refuses this if the task's process has begun and still runs.
    pub(super) async fn delete_stranded_task(&self, container_id: &str) -> Result<(), Status> {
        let request = to_containerd(DeleteTask {
            container_id: container_id.to_owned(),
        });
        let method = "/containerd.services.tasks.v1.Tasks/Delete".to_owned();
        grpc::call(
            self.container_channel(),
            method,
            request,
            Duration::from_secs(30),
        )
        .await
    }
}
