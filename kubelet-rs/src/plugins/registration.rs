//! The handshake with one plugin: `GetInfo`, the handler's decision, then `NotifyRegistrationStatus`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use self::protocol::registration_client::RegistrationClient;
use self::protocol::{InfoRequest, PluginInfo, RegistrationStatus};
use super::handler::{Plugin, PluginHandler, RegistrationGuard};
use crate::{grpc, retry};

grpc::generated_module!(protocol, "pluginregistration");

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Handlers = Arc<[Box<dyn PluginHandler>]>;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("GetInfo failed: {}", .0.message())]
    GetInfo(Status),
    #[error("NotifyRegistrationStatus failed: {}", .0.message())]
    NotifyRegistrationStatus(Status),
    #[error("plugin {name} has the type {plugin_type:?}; only {} can register here", supported.join(" and "))]
    UnsupportedType {
        name: String,
        plugin_type: String,
        supported: Vec<&'static str>,
    },
    #[error(transparent)]
    Handler(anyhow::Error),
}

/// Registers the plugin on `socket`, and keeps it registered until the future is dropped.
pub(super) async fn keep_registered(socket: PathBuf, handlers: Handlers) {
    let report =
        |cause| tracing::warn!(socket = %socket.display(), "cannot register a plugin: {cause}");
    let _guard = retry::until_ok(|| register(&socket, &handlers), report).await;
    std::future::pending().await
}

async fn register(socket: &Path, handlers: &Handlers) -> Result<Option<RegistrationGuard>, Error> {
    let mut client = RegistrationClient::new(grpc::unix_channel(socket));
    let info = grpc::with_timeout(CALL_TIMEOUT, InfoRequest {}, |request| {
        client.get_info(request)
    })
    .await
    .map_err(Error::GetInfo)?;
    let registered = call_handler(socket, &info, handlers).await;
    let error = registered.as_ref().err().map(Error::to_string);
    let status = RegistrationStatus {
        plugin_registered: error.is_none(),
        error: error.unwrap_or_default(),
    };
    let notified = grpc::with_timeout(CALL_TIMEOUT, status, |request| {
        client.notify_registration_status(request)
    })
    .await;
    // A registrar exits when it is refused, which can fail the notification. The refusal is the error to report.
    let guard = registered?;
    notified.map_err(Error::NotifyRegistrationStatus)?;
    tracing::info!(
        kind = info.r#type,
        name = info.name,
        "a plugin has registered"
    );
    Ok(guard)
}

async fn call_handler(
    socket: &Path,
    info: &PluginInfo,
    handlers: &Handlers,
) -> Result<Option<RegistrationGuard>, Error> {
    let handler = find_handler(info, handlers)?;
    let plugin = Plugin {
        name: info.name.clone(),
        endpoint: endpoint(socket, info).to_owned(),
        supported_versions: info.supported_versions.clone(),
    };
    handler
        .register_plugin(plugin)
        .await
        .map_err(Error::Handler)
}

fn find_handler<'a>(
    info: &PluginInfo,
    handlers: &'a Handlers,
) -> Result<&'a dyn PluginHandler, Error> {
    let types = handlers
        .iter()
        .map(|handler| handler.plugin_type().as_str());
    match types.clone().position(|name| name == info.r#type) {
        Some(index) => Ok(&*handlers[index]),
        None => Err(Error::UnsupportedType {
            name: info.name.clone(),
            plugin_type: info.r#type.clone(),
            supported: types.collect(),
        }),
    }
}

/// A plugin that reports no endpoint serves its API on the registration socket.
fn endpoint<'a>(socket: &'a Path, info: &'a PluginInfo) -> &'a Path {
    let path = info
        .endpoint
        .strip_prefix("unix://")
        .unwrap_or(&info.endpoint);
    if path.is_empty() {
        socket
    } else {
        Path::new(path)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::BoxFuture;

    use super::*;
    use crate::plugins::PluginType;

    /// Refuses each plugin with a message that shows what it was given.
    struct RefusingHandler(PluginType);

    impl PluginHandler for RefusingHandler {
        fn plugin_type(&self) -> PluginType {
            self.0
        }

        fn register_plugin(
            &self,
            plugin: Plugin,
        ) -> BoxFuture<'_, anyhow::Result<Option<RegistrationGuard>>> {
            let error = anyhow::anyhow!("{} at {}", self.0.as_str(), plugin.endpoint.display());
            Box::pin(async { Err(error) })
        }
    }

    async fn refusal(plugin_type: &str, endpoint: &str) -> String {
        let handlers: Vec<Box<dyn PluginHandler>> = vec![
            Box::new(RefusingHandler(PluginType::Csi)),
            Box::new(RefusingHandler(PluginType::Device)),
        ];
        let info = PluginInfo {
            r#type: plugin_type.into(),
            name: "a".into(),
            endpoint: endpoint.into(),
            supported_versions: vec!["1.0.0".into()],
        };
        let result = call_handler(Path::new("/reg.sock"), &info, &handlers.into()).await;
        result.err().unwrap().to_string()
    }

    #[tokio::test]
    async fn a_plugin_goes_to_the_handler_for_its_type() {
        assert_eq!(
            refusal("CSIPlugin", "unix:///csi.sock").await,
            "CSIPlugin at /csi.sock"
        );
        assert_eq!(
            refusal("DevicePlugin", "").await,
            "DevicePlugin at /reg.sock"
        );
    }

    #[tokio::test]
    async fn a_type_without_a_handler_is_refused() {
        assert_eq!(
            refusal("DRAPlugin", "").await,
            "plugin a has the type \"DRAPlugin\"; only CSIPlugin and DevicePlugin can register here"
        );
    }
}
