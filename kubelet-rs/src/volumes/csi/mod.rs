//! CSI: volumes that a driver on this node mounts for us.

mod attachment;
mod driver;
mod expansion;
mod mounter;
mod node_info;
mod options;
mod protocol;
mod record;
mod registration;
mod release;
mod secrets;
mod sockets;

use std::sync::Arc;

pub(super) use self::driver::Drivers;
pub(super) use self::mounter::Csi;
pub(super) use self::record::{NAME_PREFIX, Staged};
pub(super) use self::release::{figures, unpublish};
use super::Context;

/// Starts looking for drivers, and telling the cluster of them.
pub(super) fn spawn(context: &Arc<Context>) -> Drivers {
    let drivers = Drivers::default();
    context.tasks.spawn(
        "plugin-watch",
        sockets::watch(
            context.tasks.clone(),
            context.root_dir.join("plugins_registry"),
            context.files.subscribe(),
            drivers.clone(),
            context.devices.clone(),
        ),
    );
    context.tasks.spawn(
        "csi-node",
        node_info::publish(context.clone(), drivers.clone()),
    );
    drivers
}
