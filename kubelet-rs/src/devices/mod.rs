//! The device manager: device plugins, the devices allocated to containers, and the pod resources API.

mod alignment;
mod checkpoint;
mod client;
mod error;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod health;
mod list_and_watch;
mod manager;
mod pod_resources;
mod protocol;
mod registration;
mod run_options;
mod state;

use std::path::Path;

use anyhow::Context;

pub(crate) use self::checkpoint::read_checkpoint;
pub(crate) use self::error::Error;
pub(crate) use self::manager::DeviceManager;
use self::registration::SOCKET_DIR;
pub(crate) use self::state::DeviceState;
use crate::allocation::Allocator;
use crate::dra::DraManager;
use crate::pod_store::PodStore;

/// Serves the registration socket for device plugins, and the pod resources API.
pub(crate) async fn serve(
    devices: &DeviceManager,
    dra: &DraManager,
    root_dir: &Path,
    pods: PodStore,
    allocator: Allocator,
) -> anyhow::Result<()> {
    list_and_watch::expire_checkpointed_resources(devices);
    registration::serve(devices)
        .await
        .with_context(|| format!("cannot serve device plugins in {SOCKET_DIR}"))?;
    pod_resources::serve(devices, dra, root_dir, pods, allocator)
        .await
        .context("cannot serve the pod resources API")
}
