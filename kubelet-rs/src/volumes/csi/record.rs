//! Where CSI volumes are on disk, and `vol_data.json`, which says whose they are. The format is upstream's.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::volumes::error::{Error, FileResult};
use crate::volumes::host::{make_folder, mounts, names_in};
use crate::volumes::tear_down::Found;

pub(crate) const NAME_PREFIX: &str = "kubernetes.io/csi/";
const FILE_NAME: &str = "vol_data.json";
const DEVICES: &str = "volumeDevices";
pub(super) const INLINE: &str = "Ephemeral";
pub(super) const PERSISTENT: &str = "Persistent";

/// All that it takes to unmount a volume.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    pub(super) driver_name: String,
    pub(super) volume_handle: String,
    /// The volume's name on disk.
    #[serde(default, rename = "specVolID")]
    pub(super) name: String,
    #[serde(default)]
    pub(super) node_name: String,
    #[serde(default, rename = "attachmentID")]
    pub(super) attachment: String,
    #[serde(default)]
    pub(super) volume_lifecycle_mode: String,
}

/// The hash in upstream's names of attachments, inline volumes and staging folders.
pub(super) fn digest(parts: &[&str]) -> String {
    hex::encode(Sha256::digest(parts.concat()))
}

impl Record {
    /// The name in the Node's `volumesInUse` and `volumesAttached`.
    pub(crate) fn ledger_name(&self) -> String {
        format!("{NAME_PREFIX}{}^{}", self.driver_name, self.volume_handle)
    }

    /// `None` if the file is missing or damaged, as a power cut can leave it.
    fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(folder.join(FILE_NAME)).ok()?).ok()
    }

    /// The file is on disk, whole, before the driver is asked for anything that it would have to undo.
    pub(super) fn write(&self, folder: &Path) -> Result<(), Error> {
        if Self::read(folder).is_some_and(|written| written.ledger_name() == self.ledger_name()) {
            return Ok(());
        }
        make_folder(folder)?;
        let path = folder.join(FILE_NAME);
        let write = || -> std::io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            std::fs::File::open(folder)?.sync_all()
        };
        write().at("write", &path)
    }

    /// The record of a volume in a pod's folder. If it is damaged, the mount may still tell which volume it is.
    pub(super) fn of(root_dir: &Path, found: &Found) -> Option<Self> {
        if found.is_device {
            return Self::read(&DevicePaths::new(root_dir, &found.name).record_folder());
        }
        Self::read(&found.path).or_else(|| {
            let table = mounts::table().ok()?;
            let mount_at = |path: &Path| {
                let point = mounts::spelled_as_in_table(path).ok()??;
                table.iter().rfind(|mount| mount.point == point)
            };
            let published = mount_at(&target_in(&found.path))?;
            let is_source = |mount: &mounts::Mount| {
                mount.device == published.device && mount.root == published.root
            };
            let mut sources = Staged::all(root_dir)
                .ok()?
                .into_iter()
                .filter(|each| mount_at(&each.path).is_some_and(is_source));
            sources
                .next()
                .filter(|_| sources.next().is_none())
                .map(|staged| staged.volume)
        })
    }
}

/// Where a file system is published, given the volume's folder in the pod's.
pub(super) fn target_in(folder: &Path) -> PathBuf {
    folder.join("mount")
}

fn plugin_folder(root_dir: &Path) -> PathBuf {
    root_dir.join("plugins/kubernetes.io/csi")
}

/// The places of one raw block volume.
pub(super) struct DevicePaths {
    devices: PathBuf,
    name: String,
}

impl DevicePaths {
    pub(super) fn new(root_dir: &Path, name: &str) -> Self {
        Self {
            devices: plugin_folder(root_dir).join(DEVICES),
            name: name.to_owned(),
        }
    }

    pub(super) fn target(&self, uid: &str) -> PathBuf {
        self.devices.join("publish").join(&self.name).join(uid)
    }

    pub(super) fn hold(&self, uid: &str) -> PathBuf {
        self.devices.join(&self.name).join("dev").join(uid)
    }

    /// Those that are still in use are not empty, and stay.
    pub(super) fn remove_empty_folders(staged: &Staged) {
        let Some(own) = staged.record_folder.parent() else {
            return;
        };
        for folder in [
            own.with_file_name("publish").join(&staged.volume.name),
            own.join("dev"),
            own.to_owned(),
        ] {
            std::fs::remove_dir(folder).ok();
        }
    }

    fn record_folder(&self) -> PathBuf {
        self.devices.join(&self.name).join("data")
    }
}

/// Where a persistent volume is staged. A driver that does not stage gets the folders too.
#[derive(Clone)]
pub(crate) struct Staged {
    pub(crate) volume: Record,
    pub(super) path: PathBuf,
    pub(super) record_folder: PathBuf,
    pub(super) is_device: bool,
}

impl Staged {
    pub(super) fn new(root_dir: &Path, volume: Record, is_device: bool) -> Self {
        let (path, record_folder) = if is_device {
            let paths = DevicePaths::new(root_dir, &volume.name);
            (
                paths.devices.join("staging").join(&volume.name),
                paths.record_folder(),
            )
        } else {
            let folder = plugin_folder(root_dir)
                .join(&volume.driver_name)
                .join(digest(&[&volume.volume_handle]));
            (folder.join("globalmount"), folder)
        };
        Self {
            volume,
            path,
            record_folder,
            is_device,
        }
    }

    /// `None` for an inline volume, which is never staged.
    pub(crate) fn behind(root_dir: &Path, found: &Found) -> Option<Self> {
        let volume =
            Record::of(root_dir, found).filter(|volume| volume.volume_lifecycle_mode != INLINE)?;
        Some(Self::new(root_dir, volume, found.is_device))
    }

    pub(crate) fn all(root_dir: &Path) -> Result<Vec<Self>, Error> {
        let mut all = Vec::new();
        for group in names_in(&plugin_folder(root_dir))? {
            let (folder, is_device) = (plugin_folder(root_dir).join(&group), group == DEVICES);
            for name in names_in(&folder)? {
                let place = if is_device {
                    DevicePaths::new(root_dir, &name).record_folder()
                } else {
                    folder.join(name)
                };
                let staged =
                    Record::read(&place).map(|volume| Self::new(root_dir, volume, is_device));
                all.extend(staged.filter(|staged| staged.record_folder == place));
            }
        }
        Ok(all)
    }
}
