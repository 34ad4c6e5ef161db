//! Reconstructs from the disk which persistent volumes are staged, and which pods use them.

use std::collections::BTreeMap;
use std::path::Path;

use super::csi::staged::StagedVolume;
use super::error::Error;
use super::host::files::list_names;
use super::layout::{self, PodPaths};
use super::on_disk;
use super::persistent::local;
use super::persistent::shared::{NO_POD, SharedVolume, StagingMount};
use crate::ids::PodUid;
use crate::spec::PodDirectory;

/// The volumes by unique name.
pub(super) fn shared_volumes(root_dir: &Path) -> BTreeMap<String, SharedVolume> {
    let mut volumes = BTreeMap::<String, SharedVolume>::new();
    for staged in or_empty(StagedVolume::list(root_dir)) {
        let volume = volumes.entry(staged.data.unique_name()).or_default();
        volume.selinux_label = staged.data.selinux_label.clone();
        volume.staging = Some(StagingMount::Csi(staged));
    }
    let disks = layout::local_disks(root_dir);
    for name in or_empty(list_names(&disks)) {
        let volume = volumes.entry(local::unique_name(&name)).or_default();
        volume.staging = Some(StagingMount::LocalDisk(disks.join(&name)));
    }
    for name in or_empty(list_names(&PodDirectory::pods_dir(root_dir))) {
        let uid = PodUid::from(name);
        for on_disk in or_empty(on_disk::list(&PodPaths::new(root_dir, &uid))) {
            let volume = match on_disk.plugin.as_str() {
                layout::LOCAL => volumes
                    .entry(local::unique_name(&on_disk.name))
                    .or_default(),
                layout::CSI => {
                    let Some(staged) = StagedVolume::for_pod_volume(root_dir, &on_disk) else {
                        continue;
                    };
                    let volume = volumes.entry(staged.data.unique_name()).or_default();
                    volume.selinux_label = staged.data.selinux_label.clone();
                    volume.staging = Some(StagingMount::Csi(staged));
                    volume
                }
                _ => continue,
            };
            volume.pod_uids.insert(uid.clone());
        }
    }
    for volume in volumes.values_mut() {
        if volume.pod_uids.is_empty() {
            volume.pod_uids.insert(NO_POD.into());
        }
    }
    volumes
}

/// Logs an error and carries on, so that one unreadable directory does not hide the volumes in the others.
fn or_empty<T>(list: Result<Vec<T>, Error>) -> Vec<T> {
    list.inspect_err(|error| tracing::warn!("looking for mounted volumes: {error}"))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_keeps_the_selinux_label_that_it_was_mounted_with() {
        let root = tempfile::tempdir().unwrap();
        let directory = PodPaths::new(root.path(), &"a".into()).volume(layout::CSI, "data");
        let data =
            json!({"driverName": "d", "volumeHandle": "h", "seLinuxMountContext": "u:r:t:s0"});
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(directory.join("vol_data.json"), data.to_string()).unwrap();
        let volumes = shared_volumes(root.path());
        assert_eq!(
            volumes["kubernetes.io/csi/d^h"].selinux_label.as_deref(),
            Some("u:r:t:s0")
        );
    }
}
