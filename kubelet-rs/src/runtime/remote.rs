//! The gRPC connections to a runtime's sockets.

use tonic::transport::Channel;

use super::cri::image_service_client::ImageServiceClient;
use super::cri::runtime_service_client::RuntimeServiceClient;
use crate::grpc::unix_channel;

/// The same as containerd's limit on the messages that it sends.
const MAX_MESSAGE_SIZE: usize = 16 << 20;

pub(super) struct RemoteRuntime {
    pub(super) runtime_channel: Channel,
    pub(super) image_channel: Channel,
}

impl RemoteRuntime {
    /// The endpoints are paths, with or without `unix://`. An empty `image_endpoint` defaults to `endpoint`.
    pub(super) fn new(endpoint: &str, image_endpoint: &str) -> Self {
        let open =
            |endpoint: &str| unix_channel(endpoint.strip_prefix("unix://").unwrap_or(endpoint));
        let runtime_channel = open(endpoint);
        let image_channel = if image_endpoint.is_empty() {
            runtime_channel.clone()
        } else {
            open(image_endpoint)
        };
        Self {
            runtime_channel,
            image_channel,
        }
    }

    pub(super) fn runtime_service(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.runtime_channel.clone())
            .max_decoding_message_size(MAX_MESSAGE_SIZE)
    }

    pub(super) fn image_service(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.image_channel.clone())
            .max_decoding_message_size(MAX_MESSAGE_SIZE)
    }
}
