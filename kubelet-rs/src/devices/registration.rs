//! Registers device plugins. They either call `Register` on `kubelet.sock`, or put a socket in `plugins_registry`.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use component::blocking;
use futures::future::BoxFuture;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::client::{PluginClient, Plugins};
use super::error::RegistrationError;
use super::list_and_watch;
use super::manager::DeviceManager;
use super::protocol::registration_server::{Registration, RegistrationServer};
use super::protocol::{Empty, RegisterRequest, VERSION};
use crate::grpc;
use crate::plugins::{Plugin, PluginHandler, PluginType, RegistrationGuard};
use crate::spec::validation::{MAX_DNS_SUBDOMAIN_LENGTH, is_dns_subdomain};

/// Plugins use this path regardless of the kubelet's root directory.
pub(super) const SOCKET_DIR: &str = "/var/lib/kubelet/device-plugins";
/// The domain must still be a DNS subdomain after a ResourceQuota has prefixed it with `requests.`.
const MAX_DOMAIN_LENGTH: usize = MAX_DNS_SUBDOMAIN_LENGTH - "requests.".len();
const MAX_NAME_LENGTH: usize = 63;

/// Removes all sockets first. Plugins register again when their own socket disappears or `kubelet.sock` is recreated.
pub(super) async fn serve(manager: &DeviceManager) -> io::Result<()> {
    blocking(remove_sockets).await?;
    let socket = Path::new(SOCKET_DIR).join("kubelet.sock");
    let routes = Routes::new(RegistrationServer::new(manager.clone()));
    grpc::serve(&manager.tasks, "device-registration", socket, routes).await
}

fn remove_sockets() -> io::Result<()> {
    for entry in fs::read_dir(SOCKET_DIR).into_iter().flatten().flatten() {
        if entry.file_type()?.is_socket() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

#[tonic::async_trait]
impl Registration for DeviceManager {
    async fn register(&self, request: Request<RegisterRequest>) -> Result<Response<Empty>, Status> {
        let request = request.into_inner();
        let plugin = Plugin {
            name: request.resource_name,
            endpoint: Path::new(SOCKET_DIR).join(request.endpoint),
            supported_versions: vec![request.version],
        };
        match add_plugin(self, plugin).await {
            Ok(()) => Ok(Response::new(Empty {})),
            Err(error) => Err(Status::unknown(error.to_string())),
        }
    }
}

impl PluginHandler for DeviceManager {
    fn plugin_type(&self) -> PluginType {
        PluginType::Device
    }

    /// Returns no guard: a device plugin counts as present for as long as its `ListAndWatch` stream is open.
    fn register_plugin(
        &self,
        plugin: Plugin,
    ) -> BoxFuture<'_, anyhow::Result<Option<RegistrationGuard>>> {
        Box::pin(async move {
            add_plugin(self, plugin).await?;
            Ok(None)
        })
    }
}

/// Takes over from any earlier plugin for the same resource.
async fn add_plugin(manager: &DeviceManager, plugin: Plugin) -> Result<(), RegistrationError> {
    let Plugin {
        name: resource,
        endpoint,
        supported_versions: versions,
    } = plugin;
    if !versions.iter().any(|version| version == VERSION) {
        return Err(RegistrationError::UnsupportedVersions { resource, versions });
    }
    if !is_extended_resource(&resource) {
        return Err(RegistrationError::InvalidResourceName { resource });
    }
    let client = Arc::new(PluginClient::connect(resource.clone(), endpoint).await?);
    tracing::info!(resource, "a device plugin has registered");
    manager.plugins.send_modify(|plugins| {
        let earlier = plugins
            .remove(&resource)
            .into_iter()
            .flat_map(|old| [Some(old.current), old.previous]);
        let previous = earlier.flatten().find(|old| old.socket != client.socket);
        plugins.insert(
            resource,
            Plugins {
                current: client.clone(),
                previous,
            },
        );
    });
    list_and_watch::spawn(manager, client);
    Ok(())
}

/// As upstream's `IsExtendedResourceName`. One invalid name would make the API server reject the Node's whole status.
fn is_extended_resource(resource: &str) -> bool {
    let Some((domain, name)) = resource.split_once('/') else {
        return false;
    };
    let is_valid_domain = domain.len() <= MAX_DOMAIN_LENGTH && is_dns_subdomain(domain);
    is_valid_domain && is_valid_name(name) && !domain.ends_with("kubernetes.io")
}

fn is_valid_name(name: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.len() <= MAX_NAME_LENGTH
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name
            .chars()
            .all(|c| is_alphanumeric(c) || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::is_extended_resource;

    #[test]
    fn only_extended_resources_can_be_registered() {
        for resource in ["nvidia.com/gpu", "a-b.example/Mig_1.5"] {
            assert!(is_extended_resource(resource), "{resource}");
        }
        for resource in ["cpu", "kubernetes.io/x", "a/b/c", "A.com/x", "a..b/x", "a/"] {
            assert!(!is_extended_resource(resource), "{resource}");
        }
    }
}
