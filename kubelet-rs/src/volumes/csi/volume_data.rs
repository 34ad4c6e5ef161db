//! `vol_data.json`, which records the driver and the handle of a mounted CSI volume, in upstream's format.

use std::path::Path;

use component::atomic_file;
use serde::{Deserialize, Serialize};

use crate::volumes::error::{Error, FileResult};
use crate::volumes::host::files::create_dir_all;

pub(crate) const UNIQUE_NAME_PREFIX: &str = "kubernetes.io/csi/";
const FILE_NAME: &str = "vol_data.json";
const FILE_MODE: u32 = 0o600;

/// Everything needed to unmount a volume without the API server.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct VolumeData {
    pub(super) driver_name: String,
    pub(super) volume_handle: String,
    /// The volume's name on disk.
    #[serde(default, rename = "specVolID")]
    pub(super) name: String,
    #[serde(default)]
    pub(super) node_name: String,
    /// The name of the VolumeAttachment.
    #[serde(default, rename = "attachmentID")]
    pub(super) attachment_id: String,
    #[serde(default)]
    pub(super) volume_lifecycle_mode: LifecycleMode,
    /// The label in the mount option `context`.
    #[serde(
        default,
        rename = "seLinuxMountContext",
        skip_serializing_if = "Option::is_none"
    )]
    pub(crate) selinux_label: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub(super) enum LifecycleMode {
    /// An inline volume in the pod's spec.
    Ephemeral,
    #[default]
    #[serde(other)]
    Persistent,
}

impl LifecycleMode {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Ephemeral => "Ephemeral",
            Self::Persistent => "Persistent",
        }
    }
}

impl VolumeData {
    /// The name in the Node's `volumesInUse` and `volumesAttached`.
    pub(crate) fn unique_name(&self) -> String {
        format!(
            "{UNIQUE_NAME_PREFIX}{}^{}",
            self.driver_name, self.volume_handle
        )
    }

    /// `None` if the file is missing or damaged, which can happen after a power failure.
    pub(super) fn read(directory: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(directory.join(FILE_NAME)).ok()?).ok()
    }

    /// Writes the file atomically and durably. Call this before any call to the driver that would need undoing.
    pub(super) fn write(&self, directory: &Path) -> Result<(), Error> {
        let is_same = |existing: Self| {
            existing.unique_name() == self.unique_name()
                && existing.selinux_label == self.selinux_label
        };
        if Self::read(directory).is_some_and(is_same) {
            return Ok(());
        }
        create_dir_all(directory)?;
        let path = directory.join(FILE_NAME);
        let write = || atomic_file::write_durably(&path, &serde_json::to_vec(self)?, FILE_MODE);
        write().with_path("write", &path)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_selinux_label_has_upstreams_key_and_is_absent_if_there_is_none() {
        for label in [Some(json!("u:r:t:s0")), None] {
            let file =
                json!({"driverName": "d", "volumeHandle": "h", "seLinuxMountContext": label});
            let data: VolumeData = serde_json::from_value(file).unwrap();
            assert_eq!(json!(data).get("seLinuxMountContext"), label.as_ref());
        }
    }

    #[test]
    fn any_lifecycle_mode_but_ephemeral_is_read_as_persistent() {
        for (written, expected) in [
            ("Ephemeral", "Ephemeral"),
            ("Persistent", "Persistent"),
            ("", "Persistent"),
        ] {
            let file =
                json!({"driverName": "d", "volumeHandle": "h", "volumeLifecycleMode": written});
            let data: VolumeData = serde_json::from_str(&file.to_string()).unwrap();
            assert_eq!(json!(data)["volumeLifecycleMode"], expected);
        }
    }
}
