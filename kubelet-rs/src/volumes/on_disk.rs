//! Lists the volumes in a pod's directory.

use std::path::PathBuf;

use super::error::Error;
use super::host::files::list_names;
use super::layout::PodPaths;

/// An entry in a pod's `volumes` or `volumeDevices` directory.
#[derive(Clone)]
pub(super) struct VolumeOnDisk {
    /// The name of the plugin's directory, such as `kubernetes.io~csi`.
    pub(super) plugin: String,
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) is_block: bool,
}

pub(super) fn list(paths: &PodPaths) -> Result<Vec<VolumeOnDisk>, Error> {
    let mut volumes = Vec::new();
    for (directory, is_block) in [(paths.volumes(), false), (paths.devices(), true)] {
        for plugin in list_names(&directory)? {
            for name in list_names(&directory.join(&plugin))? {
                volumes.push(VolumeOnDisk {
                    path: directory.join(&plugin).join(&name),
                    plugin: plugin.clone(),
                    name,
                    is_block,
                });
            }
        }
    }
    Ok(volumes)
}
