//! `hostPath`: a path of the node, checked against its declared type.

use std::fs::{self, DirBuilder, FileType, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::HostPathVolumeSource;

use super::error::{Error, FileResult, unmet};
use super::host::may_hang_on;
use super::job::{Job, Mounted, Mounter, Usage};

pub(super) struct HostPath(pub(super) HostPathVolumeSource);

impl Mounter for HostPath {
    async fn set_up(&mut self, job: &Job) -> Result<Mounted, Error> {
        let (path, kind) = (
            PathBuf::from(&self.0.path),
            self.0.type_.clone().unwrap_or_default(),
        );
        let mounted = Mounted::new(job, path.clone(), Usage::Foreign);
        if kind.is_empty() {
            // That check looks at no file.
            return check(&path, &kind).map(|()| mounted);
        }
        let checked = may_hang_on(&mounted.path, move || check(&path, &kind));
        job.unless_stopped(checked).await??;
        Ok(mounted)
    }
}

fn check(path: &Path, kind: &str) -> Result<(), Error> {
    if path.components().any(|part| part == Component::ParentDir) {
        unmet!("hostPath {} must not contain \"..\"", path.display());
    }
    let (noun, is_right): (_, fn(&FileType) -> bool) = match kind {
        "" => return Ok(()),
        "Directory" | "DirectoryOrCreate" => ("directory", FileType::is_dir),
        "File" | "FileOrCreate" => ("file", FileType::is_file),
        "Socket" => ("socket file", FileType::is_socket),
        "CharDevice" => ("character device", FileType::is_char_device),
        "BlockDevice" => ("block device", FileType::is_block_device),
        other => unmet!("hostPath has the unknown type {other:?}"),
    };
    match (fs::metadata(path).if_found("look at", path)?, kind) {
        (Some(found), _) if is_right(&found.file_type()) => Ok(()),
        (None, "DirectoryOrCreate") => DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(path)
            .at("create", path),
        (None, "FileOrCreate") => OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o644)
            .open(path)
            .map(drop)
            .at("create", path),
        _ => unmet!(
            "hostPath type check failed: {} is not a {noun}",
            path.display()
        ),
    }
}
