//! Merges the plugins' responses to `Allocate` into what the runtime needs to run a container.

use super::protocol::ContainerAllocateResponse;
use crate::runtime::cri;
use crate::runtime::translate::DeviceRunContainerOptions;

pub(super) fn merge(options: &mut DeviceRunContainerOptions, response: ContainerAllocateResponse) {
    options.envs.extend(response.envs);
    options.annotations.extend(response.annotations);

    let devices = response.devices.into_iter().map(|device| cri::Device {
        container_path: device.container_path,
        host_path: device.host_path,
        permissions: device.permissions,
    });
    extend_unique(&mut options.devices, devices, |device| {
        &device.container_path
    });

    let cdi_devices = response
        .cdi_devices
        .into_iter()
        .map(|device| cri::CdiDevice { name: device.name });
    extend_unique(&mut options.cdi_devices, cdi_devices, |device| &device.name);

    let mounts = response.mounts.into_iter().map(|mount| cri::Mount {
        container_path: mount.container_path,
        host_path: mount.host_path,
        readonly: mount.read_only,
        ..Default::default()
    });
    extend_unique(&mut options.mounts, mounts, |mount| &mount.container_path);
}

/// Keeps the first item with each key. Two plugins may both name something that they share, such as `/dev/vfio/vfio`.
fn extend_unique<T>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>, key: fn(&T) -> &String) {
    for item in items {
        if list.iter().all(|existing| key(existing) != key(&item)) {
            list.push(item);
        }
    }
}
