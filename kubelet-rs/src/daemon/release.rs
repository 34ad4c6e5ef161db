//! Keeps the emulated release from being ahead of the API server's.

use std::convert::Infallible;
use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use component::{Backoff, Causes, ClientHandle, blocking};

use crate::config::{Config, version_skew};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// Asks once for each start, and resolves if the daemon has to start again as another release. So a node moves up only
/// when it is restarted, and not by itself when the control plane is upgraded.
pub(super) async fn changed(config: &Config, connection: &ClientHandle) -> Result<()> {
    let minor = api_server_minor(connection).await;
    let root_dir = config.root_dir.clone();
    let recorded = blocking(move || version_skew::record(&root_dir, minor)).await;
    let requested = config.requested_release;
    let allowed = version_skew::allowed_release(requested, minor);
    if allowed != config.features.release {
        tracing::warn!(%requested, "the API server's release has the kubelet start again as {allowed}");
        return recorded.context("cannot record the API server's release");
    } else if let Err(error) = recorded {
        tracing::warn!(%error, "cannot record the API server's release");
    }
    std::future::pending().await
}

async fn api_server_minor(connection: &ClientHandle) -> u32 {
    let mut backoff = RETRY_BACKOFF;
    loop {
        let client = connection.client().await;
        match tokio::time::timeout(REQUEST_TIMEOUT, version_skew::api_server_minor(&client)).await {
            // A version that cannot be read holds nothing back.
            Ok(Ok(minor)) => return minor.unwrap_or(u32::MAX),
            Ok(Err(error)) => {
                tracing::debug!(error = %Causes(&error), "cannot get the API server's version")
            }
            Err(_) => tracing::debug!("the API server does not say its version"),
        }
        backoff.wait().await;
    }
}

/// The release decides defaults all over the daemon, so a change takes a new start. systemd sees none.
pub(super) fn start_again() -> Result<Infallible> {
    let mut arguments = env::args_os();
    let program = arguments.next().context("the daemon has no command line")?;
    Err(Command::new(program).args(arguments).exec()).context("cannot start again")
}
