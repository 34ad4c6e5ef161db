//! The staging directories of CSI volumes, and how a pod's volume is identified from the disk.

use std::path::{Path, PathBuf};

use component::blocking;

use super::paths::{self, BlockVolumePaths, VOLUME_DEVICES};
use super::volume_data::{LifecycleMode, VolumeData};
use crate::volumes::error::Error;
use crate::volumes::host::files::list_names;
use crate::volumes::host::mounts;
use crate::volumes::on_disk::VolumeOnDisk;

/// Where a persistent volume is staged. The directories are created even if the driver does not stage.
#[derive(Clone)]
pub(crate) struct StagedVolume {
    pub(crate) data: VolumeData,
    /// The `staging_target_path`.
    pub(super) path: PathBuf,
    /// The directory with `vol_data.json`.
    pub(super) data_dir: PathBuf,
    /// Further directories to remove after unstaging, if they are empty.
    pub(super) parent_dirs: Vec<PathBuf>,
}

impl StagedVolume {
    pub(super) fn new(root_dir: &Path, data: VolumeData, is_block: bool) -> Self {
        if is_block {
            let paths = BlockVolumePaths::new(root_dir, &data.name);
            return Self {
                data,
                path: paths.staging(),
                data_dir: paths.data_dir(),
                parent_dirs: paths.parent_dirs(),
            };
        }
        let data_dir = paths::plugin_dir(root_dir)
            .join(&data.driver_name)
            .join(paths::digest(&[&data.volume_handle]));
        Self {
            data,
            path: data_dir.join("globalmount"),
            data_dir,
            parent_dirs: Vec::new(),
        }
    }

    /// `None` for an inline volume, which is never staged.
    pub(crate) fn for_pod_volume(root_dir: &Path, volume: &VolumeOnDisk) -> Option<Self> {
        let data = find_volume_data(root_dir, volume)?;
        let is_persistent = data.volume_lifecycle_mode == LifecycleMode::Persistent;
        is_persistent.then(|| Self::new(root_dir, data, volume.is_block))
    }

    pub(crate) fn list(root_dir: &Path) -> Result<Vec<Self>, Error> {
        let plugin_dir = paths::plugin_dir(root_dir);
        let mut volumes = Vec::new();
        for subdirectory in list_names(&plugin_dir)? {
            let is_block = subdirectory == VOLUME_DEVICES;
            let directory = plugin_dir.join(subdirectory);
            for name in list_names(&directory)? {
                let data_dir = if is_block {
                    BlockVolumePaths::new(root_dir, &name).data_dir()
                } else {
                    directory.join(name)
                };
                let staged =
                    VolumeData::read(&data_dir).map(|data| Self::new(root_dir, data, is_block));
                volumes.extend(staged.filter(|staged| staged.data_dir == data_dir));
            }
        }
        Ok(volumes)
    }
}

/// The data of a volume in a pod's directory, if it can be found.
pub(super) async fn read_volume_data(root_dir: &Path, volume: &VolumeOnDisk) -> Option<VolumeData> {
    let root_dir = root_dir.to_owned();
    let volume = volume.clone();
    blocking(move || find_volume_data(&root_dir, &volume)).await
}

fn find_volume_data(root_dir: &Path, volume: &VolumeOnDisk) -> Option<VolumeData> {
    if volume.is_block {
        return VolumeData::read(&BlockVolumePaths::new(root_dir, &volume.name).data_dir());
    }
    VolumeData::read(&volume.path).or_else(|| find_by_mount(root_dir, volume))
}

/// For a damaged `vol_data.json`: finds the only staged volume that the pod's mount is a bind mount of.
fn find_by_mount(root_dir: &Path, volume: &VolumeOnDisk) -> Option<VolumeData> {
    let table = mounts::table().ok()?;
    let mount_at = |path: &Path| mounts::find(&table, path).ok()?;
    let published = mount_at(&paths::file_system_target(&volume.path))?;
    let mut sources = StagedVolume::list(root_dir)
        .ok()?
        .into_iter()
        .filter(|staged| {
            mount_at(&staged.path).is_some_and(|mount| mounts::have_same_source(mount, published))
        });
    let source = sources.next()?;
    sources.next().is_none().then_some(source.data)
}
