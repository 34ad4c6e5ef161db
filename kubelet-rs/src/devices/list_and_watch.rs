//! Keeps each resource's devices in step with its plugin's `ListAndWatch`, and expires them when the plugin has gone.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tonic::Status;

use super::client::PluginClient;
use super::manager::DeviceManager;
use super::protocol::ListAndWatchResponse;

/// How long the devices of a disconnected plugin stay in the node's capacity, as unhealthy.
const DISCONNECT_GRACE_PERIOD: Duration = Duration::from_secs(300);
/// How long the Node shows a resource with a capacity of 0 before the resource is removed.
const RESOURCE_REMOVAL_DELAY: Duration = Duration::from_secs(300);

/// Follows the plugin until another one registers for the same resource.
pub(super) fn spawn(manager: &DeviceManager, plugin: Arc<PluginClient>) {
    let mut plugins = manager.plugins.subscribe();
    let task_manager = manager.clone();
    manager.tasks.spawn_finite("device-plugin", async move {
        let replaced = plugins.wait_for(|plugins| {
            let current = plugins.get(&plugin.resource);
            !current.is_some_and(|plugins| Arc::ptr_eq(&plugins.current, &plugin))
        });
        tokio::select! {
            biased;
            () = async { replaced.await.ok(); } => {}
            () = follow(&task_manager, &plugin) => {}
        }
    });
}

/// Removes each resource in the checkpoint unless its plugin registers again in time.
pub(super) fn expire_checkpointed_resources(manager: &DeviceManager) {
    let resources: Vec<_> = manager.state.borrow().devices.keys().cloned().collect();
    for resource in resources {
        let mut plugins = manager.plugins.subscribe();
        let task_manager = manager.clone();
        manager.tasks.spawn_finite("device-plugin", async move {
            let registered = plugins.wait_for(|plugins| plugins.contains_key(&resource));
            tokio::select! {
                () = async { registered.await.ok(); } => {}
                () = remove_resource(&task_manager, &resource) => {}
            }
        });
    }
}

async fn follow(manager: &DeviceManager, plugin: &PluginClient) {
    let resource = &plugin.resource;
    let result = apply_updates(manager, plugin).await;
    let cause = match &result {
        Ok(()) => "it ended its list of devices",
        Err(status) => status.message(),
    };
    tracing::warn!(resource, cause, "a device plugin has gone");
    if return_to_previous(manager, plugin) {
        return;
    }
    manager
        .state
        .send_modify(|state| state.mark_unhealthy(resource));
    sleep(DISCONNECT_GRACE_PERIOD).await;
    manager
        .state
        .send_modify(|state| state.clear_devices(resource));
    remove_resource(manager, resource).await;
}

/// Returns false if there is none. One that has gone as well is found out by its own `ListAndWatch`.
fn return_to_previous(manager: &DeviceManager, gone: &PluginClient) -> bool {
    let mut successor = None;
    manager.plugins.send_if_modified(|plugins| {
        if let Some(plugins) = plugins.get_mut(&gone.resource)
            && std::ptr::eq(&*plugins.current, gone)
            && let Some(previous) = plugins.previous.take()
        {
            plugins.current = previous.clone();
            successor = Some(previous);
        }
        successor.is_some()
    });
    successor.map(|plugin| spawn(manager, plugin)).is_some()
}

async fn apply_updates(manager: &DeviceManager, plugin: &PluginClient) -> Result<(), Status> {
    let mut updates = plugin.list_and_watch().await?;
    while let Some(ListAndWatchResponse { mut devices }) = updates.message().await? {
        devices.sort_by(|one, other| one.id.cmp(&other.id));
        devices.dedup_by(|one, other| one.id == other.id);
        let has_changed = manager.state.send_if_modified(|state| {
            let previous = state
                .devices
                .insert(plugin.resource.clone(), devices.clone());
            previous.is_none_or(|previous| previous != devices)
        });
        if has_changed {
            manager.write_checkpoint_or_warn().await;
        }
    }
    Ok(())
}

/// Waits until no pod has the resource's devices. It is then removed, because its name may be reused without a plugin.
async fn remove_resource(manager: &DeviceManager, resource: &str) {
    sleep(RESOURCE_REMOVAL_DELAY).await;
    let mut changes = manager.subscribe();
    while !manager
        .state
        .send_if_modified(|state| state.remove_if_unused(resource))
    {
        changes.changed().await.ok();
    }
    manager.write_checkpoint_or_warn().await;
}
