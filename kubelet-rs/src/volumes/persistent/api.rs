//! Reads PersistentVolumeClaims and PersistentVolumes. A node may get those, but not watch them.

use component::Api;
use component::api::ApiObject;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::Client;
use serde::Serialize;

use crate::sources::offline::Key;
use crate::volumes::error::Error;
use crate::volumes::migration::translate_persistent;
use crate::volumes::task::VolumeTask;

pub(crate) async fn get_claim(
    task: &VolumeTask,
    name: &str,
) -> Result<PersistentVolumeClaim, Error> {
    let api = |client| Api::namespaced(client, &task.namespace);
    get(task, Some(&task.namespace), name, api).await
}

/// An in-tree volume is returned as its CSI equivalent.
pub(crate) async fn get_volume(task: &VolumeTask, name: &str) -> Result<PersistentVolume, Error> {
    translate_persistent(get(task, None, name, Api::all).await?)
}

async fn get<K: ApiObject + Serialize>(
    task: &VolumeTask,
    namespace: Option<&str>,
    name: &str,
    api: impl FnOnce(Client) -> Api<K>,
) -> Result<K, Error> {
    let offline = &task.context.offline;
    let key = Key::of::<K>(namespace, name);
    if let Some(stored) = offline.recall(&key) {
        return Ok(stored);
    }
    let action = format!("read {} {name:?}", K::kind(&()));
    let request = |client| async { api(client).get(name).await };
    let object = task.request(action, request).await?;
    offline.remember(key, &object);
    Ok(object)
}
