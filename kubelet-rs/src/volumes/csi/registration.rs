//! The handshake with a plugin: ask what it is, then tell it whether it is accepted.

use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use tonic::transport::Channel;

use super::driver::{Driver, Drivers, Registered};
use super::protocol::{NodeInfo, PluginInfo, RegistrationStatus};
use crate::devices::Devices;
use crate::grpc::{unary, unix_channel};
use crate::volumes::error::{Error, unmet};
use crate::volumes::retry::persist;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Keeps the plugin behind a socket registered, until the future is dropped.
pub(super) async fn keep(socket: PathBuf, drivers: Drivers, devices: Devices) {
    let report =
        |cause| tracing::warn!(socket = %socket.display(), "cannot register a plugin: {cause}");
    let _registered = persist(|| register(&socket, &drivers, &devices), report).await;
    std::future::pending().await
}

/// A device plugin stays registered for as long as it lists its devices.
async fn register(
    socket: &Path,
    drivers: &Drivers,
    devices: &Devices,
) -> Result<Option<Registered>, Error> {
    let channel = unix_channel(socket);
    let plugin: PluginInfo = handshake(&channel, "GetInfo", ()).await?;
    let endpoint = plugin
        .endpoint
        .strip_prefix("unix://")
        .unwrap_or(&plugin.endpoint);
    let endpoint = if endpoint.is_empty() {
        socket
    } else {
        Path::new(endpoint)
    };
    let outcome = if plugin.kind == "DevicePlugin" {
        devices
            .register(
                &plugin.name,
                &plugin.supported_versions,
                endpoint.to_owned(),
            )
            .await
            .map(|()| None)
            .map_err(Error::Unmet)
    } else {
        connect(&plugin, endpoint)
            .await
            .map(|driver| Some(drivers.add(driver)))
    };
    let error = outcome.as_ref().err().map(Error::to_string);
    let status = RegistrationStatus {
        plugin_registered: error.is_none(),
        error: error.unwrap_or_default(),
    };
    // A registrar exits when it is refused, so the refusal matters more than its answer.
    let notified = handshake::<()>(&channel, "NotifyRegistrationStatus", status).await;
    let registered = outcome?;
    notified?;
    tracing::info!(
        kind = plugin.kind,
        name = plugin.name,
        "a plugin has registered"
    );
    Ok(registered)
}

async fn handshake<Answer: Message + Default + 'static>(
    channel: &Channel,
    call: &str,
    request: impl Message + 'static,
) -> Result<Answer, Error> {
    let answer = unary(
        channel,
        format!("/pluginregistration.Registration/{call}"),
        request,
        HANDSHAKE_TIMEOUT,
    )
    .await;
    answer.map_err(|status| Error::Unmet(format!("{call} failed: {}", status.message())))
}

async fn connect(plugin: &PluginInfo, endpoint: &Path) -> Result<Driver, Error> {
    check(plugin)?;
    let channel = unix_channel(endpoint);
    let mut driver = Driver {
        name: plugin.name.clone(),
        channel,
        info: NodeInfo::default(),
    };
    driver.info = driver.call("NodeGetInfo", ()).await?;
    if driver.info.node_id.is_empty() {
        unmet!("CSI driver {} reports no node ID", driver.name);
    }
    Ok(driver)
}

fn check(plugin: &PluginInfo) -> Result<(), Error> {
    let PluginInfo {
        kind,
        name,
        supported_versions,
        ..
    } = plugin;
    if kind != "CSIPlugin" {
        unmet!(
            "plugin {name} has the type {kind:?}; only CSIPlugin and DevicePlugin can register here"
        );
    }
    // One name that the API server refuses would keep all drivers out of the CSINode.
    let is_label = |label: &str| {
        label.trim_matches('-') == label
            && !label.is_empty()
            && label.chars().all(|c| c == '-' || c.is_ascii_alphanumeric())
    };
    if name.len() > 63 || !name.split('.').all(is_label) {
        unmet!("the CSI driver's name {name:?} is not a domain name of at most 63 characters");
    }
    if !supported_versions
        .iter()
        .any(|version| version.trim_start_matches('v').starts_with("1."))
    {
        unmet!("CSI driver {name} supports the versions {supported_versions:?}, but 1.x is needed");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_well_named_csi_1_drivers_are_accepted() {
        let accepts = |kind: &str, name: &str, version: &str| {
            let supported_versions = vec!["0.3.0".to_owned(), version.to_owned()];
            check(&PluginInfo {
                kind: kind.into(),
                name: name.into(),
                endpoint: String::new(),
                supported_versions,
            })
            .is_ok()
        };
        assert!(
            accepts("CSIPlugin", "a-b.example", "1.0.0") && accepts("CSIPlugin", "a", "v1.9.0")
        );
        assert!(!accepts("DRAPlugin", "a", "1.0.0") && !accepts("CSIPlugin", "a", "10.0.0"));
        assert!(
            ["", "a/b", "a..b", "-a"]
                .iter()
                .all(|name| !accepts("CSIPlugin", name, "1.0.0"))
        );
    }
}
