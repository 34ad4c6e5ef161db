//! Reads PersistentVolumeClaims and PersistentVolumes. A node may get those, but not watch them.

use component::Api;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};

use crate::volumes::error::Error;
use crate::volumes::migration::translate_persistent;
use crate::volumes::task::VolumeTask;

pub(crate) async fn get_claim(
    task: &VolumeTask,
    name: &str,
) -> Result<PersistentVolumeClaim, Error> {
    let get = |client| async move { Api::namespaced(client, &task.namespace).get(name).await };
    task.request(format!("read PersistentVolumeClaim {name:?}"), get)
        .await
}

/// An in-tree volume is returned as its CSI equivalent.
pub(crate) async fn get_volume(task: &VolumeTask, name: &str) -> Result<PersistentVolume, Error> {
    let get = |client| async { Api::all(client).get(name).await };
    let volume = task.request(format!("read PersistentVolume {name:?}"), get);
    translate_persistent(volume.await?)
}
