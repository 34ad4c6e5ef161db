//! Where CSI volumes are on disk. These are upstream's paths.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::ids::PodUid;
use crate::volumes::on_disk::VolumeOnDisk;

/// The subdirectory of [`plugin_dir`] for raw block volumes. All others are named after drivers.
pub(super) const VOLUME_DEVICES: &str = "volumeDevices";

/// The hash in upstream's names of VolumeAttachments, inline volumes and staging directories.
pub(super) fn digest(parts: &[&str]) -> String {
    hex::encode(Sha256::digest(parts.concat()))
}

pub(super) fn plugin_dir(root_dir: &Path) -> PathBuf {
    root_dir.join("plugins/kubernetes.io/csi")
}

/// The target path of a file system volume, given the volume's directory in the pod's.
pub(super) fn file_system_target(volume_dir: &Path) -> PathBuf {
    volume_dir.join("mount")
}

/// The path at which the driver has published a pod's volume.
pub(super) fn target(root_dir: &Path, uid: &PodUid, volume: &VolumeOnDisk) -> PathBuf {
    if volume.is_block {
        BlockVolumePaths::new(root_dir, &volume.name).target(uid)
    } else {
        file_system_target(&volume.path)
    }
}

pub(super) fn to_proto_string(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub(super) struct BlockVolumePaths {
    volume_devices: PathBuf,
    name: String,
}

impl BlockVolumePaths {
    pub(super) fn new(root_dir: &Path, name: &str) -> Self {
        Self {
            volume_devices: plugin_dir(root_dir).join(VOLUME_DEVICES),
            name: name.to_owned(),
        }
    }

    pub(super) fn staging(&self) -> PathBuf {
        self.volume_devices.join("staging").join(&self.name)
    }

    pub(super) fn target(&self, uid: &PodUid) -> PathBuf {
        self.publish_dir().join(uid)
    }

    /// The file to which the device is bind-mounted for a pod.
    pub(super) fn map_path(&self, uid: &PodUid) -> PathBuf {
        self.map_dir().join(uid)
    }

    /// The directory with `vol_data.json`.
    pub(super) fn data_dir(&self) -> PathBuf {
        self.volume_dir().join("data")
    }

    /// The parents of the paths above that belong to this volume alone, innermost first.
    pub(super) fn parent_dirs(&self) -> Vec<PathBuf> {
        vec![self.publish_dir(), self.map_dir(), self.volume_dir()]
    }

    fn publish_dir(&self) -> PathBuf {
        self.volume_devices.join("publish").join(&self.name)
    }

    fn map_dir(&self) -> PathBuf {
        self.volume_dir().join("dev")
    }

    fn volume_dir(&self) -> PathBuf {
        self.volume_devices.join(&self.name)
    }
}
