//! The gRPC connections to a runtime's sockets.

use tonic::transport::Channel;

use super::cri::image_service_client::ImageServiceClient;
use super::cri::runtime_service_client::RuntimeServiceClient;
use crate::grpc::unix_channel;

/// containerd's own bound on a reply.
const LARGEST_MESSAGE: usize = 16 << 20;

pub(super) struct RemoteRuntime {
    pub(super) containers: Channel,
    pub(super) images: Channel,
}

impl RemoteRuntime {
    /// The endpoints are paths, with or without `unix://`. An empty image endpoint means the runtime's.
    pub(super) fn new(endpoint: &str, image_endpoint: &str) -> Self {
        let open =
            |endpoint: &str| unix_channel(endpoint.strip_prefix("unix://").unwrap_or(endpoint));
        let containers = open(endpoint);
        let images = if image_endpoint.is_empty() {
            containers.clone()
        } else {
            open(image_endpoint)
        };
        Self { containers, images }
    }

    pub(super) fn containers(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.containers.clone())
            .max_decoding_message_size(LARGEST_MESSAGE)
    }

    pub(super) fn images(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.images.clone()).max_decoding_message_size(LARGEST_MESSAGE)
    }
}
