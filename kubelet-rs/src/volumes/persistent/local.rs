//! `local`: a directory or a disk of this node.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::LocalVolumeSource;
use tokio_util::sync::CancellationToken;

use super::block;
use super::mount_spec::MountSpec;
use super::shared::StagingMount;
use crate::volumes::error::{Error, FileResult, failed_precondition};
use crate::volumes::host::command::{self, HostCommand, WHOLE_DISK_TIMEOUT};
use crate::volumes::host::hanging::{blocking_on_mount_thread, blocking_on_own_thread};
use crate::volumes::host::mounts;
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::layout;
use crate::volumes::limiter::KeyedSemaphore;
use crate::volumes::task::{MountKind, MountedVolume, Mounter, VolumeTask};

const DEFAULT_FS_TYPE: &str = "ext4";
/// How much of a disk is read to check that it is readable.
const READ_CHECK_BYTES: usize = 4096;
const BLKID_FOUND_NOTHING: i32 = 2;
/// The exit codes of `fsck` that allow mounting: it repaired the file system, or has no checker for its type.
const FSCK_ACCEPTED_CODES: [i32; 4] = [1, 2, 3, 8];

/// By unique volume name. A second pod must not start while `fsGroup` is being applied for the first.
static SET_UP_LOCKS: KeyedSemaphore<String, 1> = KeyedSemaphore::new();

pub(crate) struct Local {
    path: PathBuf,
    file_system: String,
    mount_spec: MountSpec,
    /// Whether to apply `fsGroup`. A mount that exists already is left as it is. This is decided once, so that a
    /// retry does not skip the mount that its own failed attempt made.
    needs_fs_group: Option<bool>,
}

/// The name under which pods share the volume.
pub(crate) fn unique_name(volume: &str) -> String {
    format!("kubernetes.io/local-volume/{volume}")
}

impl Local {
    pub(super) fn new(source: LocalVolumeSource, mount_spec: MountSpec) -> Self {
        let LocalVolumeSource { path, fs_type } = source;
        let file_system = fs_type
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| DEFAULT_FS_TYPE.to_owned());
        Self {
            path: path.into(),
            file_system,
            mount_spec,
            needs_fs_group: None,
        }
    }

    /// The directory to bind-mount for the pod. A disk is mounted once for all pods.
    async fn source_dir(&self, task: &VolumeTask, is_disk: bool) -> Result<PathBuf, Error> {
        if !is_disk {
            return Ok(self.path.clone());
        }
        let target = layout::local_disks(&task.context.root_dir).join(&self.mount_spec.name);
        let stage = mount_disk(
            self.path.clone(),
            self.file_system.clone(),
            target.clone(),
            self.mount_spec.clone(),
        );
        task.shared
            .stage(
                &unique_name(&self.mount_spec.name),
                StagingMount::LocalDisk(target.clone()),
                stage,
            )
            .await?;
        Ok(target)
    }
}

impl Mounter for Local {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        let source = self.path.clone();
        let file_type = task
            .unless_stopped(blocking_on_mount_thread(&self.path, move || {
                std::fs::metadata(&source).with_path("use", &source)
            }))
            .await??
            .file_type();
        if !file_type.is_block_device() && (self.mount_spec.is_block || !file_type.is_dir()) {
            let expected = if self.mount_spec.is_block {
                "a block device"
            } else {
                "a directory or a block device"
            };
            failed_precondition!("{} is not {expected}", self.path.display());
        }
        let name = unique_name(&self.mount_spec.name);
        let is_only_pod = task
            .unless_stopped(task.shared.add_pod(&name, &task.uid, &self.mount_spec))
            .await??;
        if self.mount_spec.is_block {
            let link = task.paths.device(layout::LOCAL, &self.mount_spec.name);
            block::link(&self.path, &link).await?;
            let map_path =
                layout::local_map_path(&task.context.root_dir, &self.mount_spec.name, &task.uid);
            block::map(&self.path, &map_path).await?;
            return Ok(MountedVolume::new(task, link, MountKind::BlockDevice));
        }
        let path = task.paths.volume(layout::LOCAL, &self.mount_spec.name);
        // `fsGroup` is not applied while any pod is running on the volume, whether this one or another.
        let _lock = task.unless_stopped(SET_UP_LOCKS.acquire(name)).await?;
        let is_adopted = task.has_started() && command::is_mounted(&path).await?;
        let is_first = is_only_pod || !is_mounted_for_another_pod(&path).await?;
        let needs_fs_group = *self
            .needs_fs_group
            .get_or_insert(is_first && !is_adopted && !self.mount_spec.read_only);
        let options = [vec!["bind".to_owned()], self.mount_spec.options()].concat();
        command::mount(
            None,
            "none",
            self.source_dir(task, file_type.is_block_device()).await?,
            &path,
            &options,
            &task.stop,
        )
        .await?;
        if let Some(group) = FsGroup::of(&task.pod()).filter(|_| needs_fs_group) {
            let path = path.clone();
            blocking_on_own_thread(move || group.apply(&path)).await?;
        }
        Ok(MountedVolume::new(task, path, MountKind::Managed))
    }
}

async fn is_mounted_for_another_pod(own: &Path) -> Result<bool, Error> {
    /// The end of a pod's mount point is `<uid>/volumes/<plugin>/<volume>`. These are the components after the UID.
    const VOLUME_COMPONENTS: usize = 3;
    fn last_components(path: &Path) -> Vec<&OsStr> {
        path.iter().rev().take(VOLUME_COMPONENTS + 1).collect()
    }
    let table = blocking_on_own_thread(mounts::table).await?;
    let own = last_components(own);
    let mut points = table
        .iter()
        .map(|mount| last_components(&mount.mount_point));
    Ok(points.any(|other| {
        other != own && other.get(..VOLUME_COMPONENTS) == own.get(..VOLUME_COMPONENTS)
    }))
}

/// Formats the disk only if it has neither a file system nor a partition table.
async fn mount_disk(
    disk: PathBuf,
    file_system: String,
    target: PathBuf,
    mount_spec: MountSpec,
) -> Result<(), Error> {
    if command::is_mounted(&target).await? {
        return Ok(());
    }
    // `blkid` gives the same result for an unreadable disk as for a blank one, so check that first.
    let readable = disk.clone();
    blocking_on_own_thread(move || {
        std::fs::File::open(&readable)
            .and_then(|mut file| file.read_exact(&mut [0; READ_CHECK_BYTES]))
            .with_path("read", &readable)
    })
    .await?;
    let probe = HostCommand::new(
        "blkid",
        ["-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export"],
    )
    .arg(&disk);
    let signatures = probe.run(&[BLKID_FOUND_NOTHING]).await?;
    let signature = |key| signatures.lines().find_map(|line| line.strip_prefix(key));
    match signature("TYPE=") {
        Some(found)
            if found != file_system
                && !(found.starts_with("ext") && file_system.starts_with("ext")) =>
        {
            failed_precondition!(
                "{} holds {found}, not {file_system}; it is left as it is",
                disk.display()
            )
        }
        Some(_) if mount_spec.is_mounted_read_only() => {}
        Some(_) => {
            HostCommand::new("fsck", ["-a"])
                .with_timeout(WHOLE_DISK_TIMEOUT)
                .arg(&disk)
                .run(&FSCK_ACCEPTED_CODES)
                .await?;
        }
        None if signature("PTTYPE=").is_some() => {
            failed_precondition!("{} has partitions; it is left as it is", disk.display())
        }
        None if mount_spec.is_mounted_read_only() => {
            failed_precondition!("{} is blank and read-only", disk.display())
        }
        None => format(&disk, &file_system).await?,
    }
    command::mount(
        None,
        &file_system,
        &disk,
        &target,
        &mount_spec.options(),
        &CancellationToken::new(),
    )
    .await
}

async fn format(disk: &Path, file_system: &str) -> Result<(), Error> {
    // The type becomes part of a program name, `mkfs.<type>`.
    if !file_system.chars().all(|c| c.is_ascii_alphanumeric()) {
        failed_precondition!("fsType {file_system:?} is not the name of a file system");
    }
    tracing::info!(disk = %disk.display(), file_system, "formatting a blank disk");
    // Reserve no blocks for root, because the volume is for pods alone.
    let options: &[&str] = if file_system.starts_with("ext") {
        &["-m0"]
    } else {
        &[]
    };
    HostCommand::new(format!("mkfs.{file_system}"), options)
        .with_timeout(WHOLE_DISK_TIMEOUT)
        .arg(disk)
        .run(&[])
        .await?;
    Ok(())
}
