//! `hostPath`: a path of the node, checked against its declared type.

use std::fs::{self, DirBuilder, FileType, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::HostPathVolumeSource;

use super::error::{Error, FileResult, failed_precondition};
use super::host::hanging::blocking_on_mount_thread;
use super::task::{MountKind, MountedVolume, Mounter, VolumeTask};
use crate::spec::validation::has_backsteps;

const DIRECTORY_MODE: u32 = 0o755;
const FILE_MODE: u32 = 0o644;

pub(super) struct HostPath(pub(super) HostPathVolumeSource);

#[derive(Clone, Copy)]
enum HostPathType {
    Directory,
    DirectoryOrCreate,
    File,
    FileOrCreate,
    Socket,
    CharDevice,
    BlockDevice,
}

impl Mounter for HostPath {
    async fn set_up(&mut self, task: &VolumeTask) -> Result<MountedVolume, Error> {
        let HostPathVolumeSource { path, type_ } = &self.0;
        if has_backsteps(path) {
            failed_precondition!("hostPath {path} must not contain \"..\"");
        }
        let path = PathBuf::from(path);
        let mounted = MountedVolume::new(task, path.clone(), MountKind::Unmanaged);
        if let Some(path_type) = HostPathType::parse(type_.as_deref().unwrap_or_default())? {
            let checked =
                blocking_on_mount_thread(&mounted.path, move || check_or_create(&path, path_type));
            task.unless_stopped(checked).await??;
        }
        Ok(mounted)
    }
}

impl HostPathType {
    /// `None` for the empty type, with which the path is not checked.
    fn parse(name: &str) -> Result<Option<Self>, Error> {
        Ok(Some(match name {
            "" => return Ok(None),
            "Directory" => Self::Directory,
            "DirectoryOrCreate" => Self::DirectoryOrCreate,
            "File" => Self::File,
            "FileOrCreate" => Self::FileOrCreate,
            "Socket" => Self::Socket,
            "CharDevice" => Self::CharDevice,
            "BlockDevice" => Self::BlockDevice,
            other => failed_precondition!("hostPath has the unknown type {other:?}"),
        }))
    }

    fn matches(self, file_type: FileType) -> bool {
        match self {
            Self::Directory | Self::DirectoryOrCreate => file_type.is_dir(),
            Self::File | Self::FileOrCreate => file_type.is_file(),
            Self::Socket => file_type.is_socket(),
            Self::CharDevice => file_type.is_char_device(),
            Self::BlockDevice => file_type.is_block_device(),
        }
    }

    fn description(self) -> &'static str {
        match self {
            Self::Directory | Self::DirectoryOrCreate => "directory",
            Self::File | Self::FileOrCreate => "file",
            Self::Socket => "socket file",
            Self::CharDevice => "character device",
            Self::BlockDevice => "block device",
        }
    }
}

fn check_or_create(path: &Path, path_type: HostPathType) -> Result<(), Error> {
    match (fs::metadata(path).if_found("look at", path)?, path_type) {
        (Some(metadata), _) if path_type.matches(metadata.file_type()) => Ok(()),
        (None, HostPathType::DirectoryOrCreate) => DirBuilder::new()
            .recursive(true)
            .mode(DIRECTORY_MODE)
            .create(path)
            .with_path("create", path),
        (None, HostPathType::FileOrCreate) => {
            OpenOptions::new()
                .append(true)
                .create(true)
                .mode(FILE_MODE)
                .open(path)
                .with_path("create", path)?;
            Ok(())
        }
        _ => failed_precondition!(
            "hostPath type check failed: {} is not a {}",
            path.display(),
            path_type.description()
        ),
    }
}
