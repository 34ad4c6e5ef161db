//! The calls to one device plugin.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use super::error::{Error, RegistrationError};
use super::protocol::device_plugin_client::DevicePluginClient;
use super::protocol::{
    AllocateRequest, ContainerAllocateRequest, ContainerPreferredAllocationRequest,
    DevicePluginOptions, Empty, ListAndWatchResponse, PreStartContainerRequest,
    PreferredAllocationRequest,
};
use crate::grpc;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_RETRY_DELAY: Duration = Duration::from_millis(200);
/// The API sets no timeout for `Allocate`, during which a plugin may reset or program a device.
const ALLOCATE_TIMEOUT: Duration = Duration::from_secs(600);

/// Those that serve one resource.
pub(super) struct Plugins {
    /// The last to register.
    pub(super) current: Arc<PluginClient>,
    /// The one before, if it has another socket. It takes over if an update of the plugin is rolled back.
    pub(super) previous: Option<Arc<PluginClient>>,
}

pub(super) struct PluginClient {
    pub(super) resource: String,
    pub(super) socket: PathBuf,
    /// Read once at registration, so that a container can restart while the plugin is down.
    pub(super) options: DevicePluginOptions,
    client: DevicePluginClient<Channel>,
}

impl PluginClient {
    pub(super) async fn connect(
        resource: String,
        socket: PathBuf,
    ) -> Result<Self, RegistrationError> {
        let mut client = DevicePluginClient::new(grpc::unix_channel(socket.clone()));
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        loop {
            let options = grpc::with_timeout(CALL_TIMEOUT, Empty {}, |request| {
                client.get_device_plugin_options(request)
            })
            .await;
            match options {
                Ok(options) => {
                    return Ok(Self {
                        resource,
                        socket,
                        options,
                        client,
                    });
                }
                // A plugin may register just before it starts to listen.
                Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => {
                    sleep(CONNECT_RETRY_DELAY).await;
                }
                Err(status) => {
                    return Err(RegistrationError::GetOptions {
                        cause: status.into(),
                    });
                }
            }
        }
    }

    pub(super) async fn list_and_watch(&self) -> Result<Streaming<ListAndWatchResponse>, Status> {
        let response = self.client.clone().list_and_watch(Empty {}).await?;
        Ok(response.into_inner())
    }

    /// Returns the IDs of the devices that the plugin prefers.
    pub(super) async fn get_preferred_allocation(
        &self,
        request: ContainerPreferredAllocationRequest,
    ) -> Result<Vec<String>, Error> {
        let mut client = self.client.clone();
        let request = PreferredAllocationRequest {
            container_requests: vec![request],
        };
        let response = grpc::with_timeout(CALL_TIMEOUT, request, |request| {
            client.get_preferred_allocation(request)
        })
        .await
        .map_err(|status| self.error("GetPreferredAllocation", status))?;
        let containers = response.container_responses.into_iter();
        Ok(containers
            .flat_map(|container| container.device_ids)
            .collect())
    }

    /// Returns the encoded `ContainerAllocateResponse`, if the plugin sent one.
    pub(super) async fn allocate(
        &self,
        devices_ids: Vec<String>,
    ) -> Result<Option<Vec<u8>>, Error> {
        let mut client = self.client.clone();
        let request = AllocateRequest {
            container_requests: vec![ContainerAllocateRequest { devices_ids }],
        };
        let response = grpc::with_timeout(ALLOCATE_TIMEOUT, request, |request| {
            client.allocate(request)
        })
        .await
        .map_err(|status| self.error("Allocate", status))?;
        Ok(response.container_responses.into_iter().next())
    }

    pub(super) async fn pre_start_container(&self, devices_ids: Vec<String>) -> Result<(), Error> {
        let mut client = self.client.clone();
        let request = PreStartContainerRequest { devices_ids };
        grpc::with_timeout(CALL_TIMEOUT, request, |request| {
            client.pre_start_container(request)
        })
        .await
        .map_err(|status| self.error("PreStartContainer", status))?;
        Ok(())
    }

    fn error(&self, method: &'static str, status: Status) -> Error {
        Error::Call {
            method,
            resource: self.resource.clone(),
            status,
        }
    }
}
