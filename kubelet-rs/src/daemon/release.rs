//! Keeps the emulated release from being ahead of the API server's.

use anyhow::{Context, Result};
use component::skew;
use component::{ClientHandle, blocking};

use crate::config::{Config, version_skew};

/// Asks once for each start, and resolves if the daemon has to start again as another release. So a node moves up only
/// when it is restarted, and not by itself when the control plane is upgraded.
pub(super) async fn changed(config: &Config, connection: &ClientHandle) -> Result<()> {
    let minor = skew::wait_for_api_server_minor(connection).await;
    let root_dir = config.root_dir.clone();
    let recorded = blocking(move || version_skew::record(&root_dir, minor)).await;
    let requested = config.requested_release;
    let allowed = skew::allowed_release(requested, minor);
    if allowed != config.features.release {
        tracing::warn!(%requested, "the API server's release has the kubelet start again as {allowed}");
        return recorded.context("cannot record the API server's release");
    } else if let Err(error) = recorded {
        tracing::warn!(%error, "cannot record the API server's release");
    }
    std::future::pending().await
}
