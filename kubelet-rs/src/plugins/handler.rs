//! The interface between plugin registration and the modules that use plugins.

use std::path::PathBuf;

use futures::future::BoxFuture;

#[derive(Clone, Copy)]
pub(crate) enum PluginType {
    Csi,
    Device,
    Dra,
}

impl PluginType {
    /// The `type` that such a plugin reports in `GetInfo`.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Csi => "CSIPlugin",
            Self::Device => "DevicePlugin",
            Self::Dra => "DRAPlugin",
        }
    }
}

/// A plugin that asks to be registered.
pub(crate) struct Plugin {
    /// The name of a CSI or DRA driver, or the resource name of a device plugin.
    pub(crate) name: String,
    /// The socket of the plugin's own API, which may differ from its registration socket.
    pub(crate) endpoint: PathBuf,
    pub(crate) supported_versions: Vec<String>,
}

/// Deregisters a plugin when dropped. That happens when its registration socket is removed, or the handshake fails.
pub(crate) type RegistrationGuard = Box<dyn Send>;

pub(crate) trait PluginHandler: Send + Sync {
    fn plugin_type(&self) -> PluginType;

    /// Validates the plugin and connects to it. An error is sent to the plugin, and the registration is retried.
    /// A handler that notices by itself when the plugin has gone returns no guard.
    fn register_plugin(
        &self,
        plugin: Plugin,
    ) -> BoxFuture<'_, anyhow::Result<Option<RegistrationGuard>>>;
}
