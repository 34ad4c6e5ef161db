//! Reads a file that a pod has written into its `emptyDir`, for `fileKeyRef`.
//!
//! The pod can put anything under that name, and swap it at any time. So the file is first opened without being read,
//! in a way that cannot leave the volume, and is read through that descriptor only if it is a regular file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use k8s_openapi::api::core::v1::{FileKeySelector, Pod};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, open, openat2};

use super::error::{Error, FileResult, failed_precondition};
use super::host::files::proc_fd_path;
use super::host::hanging::blocking_on_own_thread;
use super::host::tree;
use super::pod_volumes::PodVolumes;
use super::references::is_in_volume_mounts;
use crate::spec::PodExt;

impl PodVolumes {
    /// Returns at most the first `max_bytes` of the file.
    pub(crate) async fn read_env_file(
        &self,
        pod: &Pod,
        selector: &FileKeySelector,
        max_bytes: usize,
    ) -> Result<Vec<u8>, Error> {
        let name = &selector.volume_name;
        let mut volumes = pod.pod_spec().volumes.iter().flatten();
        if !volumes.any(|volume| volume.name == *name && volume.empty_dir.is_some()) {
            failed_precondition!("the pod has no emptyDir volume {name:?}");
        } else if !is_in_volume_mounts(pod, name) {
            failed_precondition!("no container mounts the volume {name:?}");
        }
        let volume = self.wait_until_mounted(name).await?;
        let path = selector.path.clone();
        let token = self.cleanup_guard();
        blocking_on_own_thread(move || {
            let _token = token;
            read_inside(&volume.path, Path::new(&path), max_bytes)
        })
        .await
    }
}

/// As upstream's `SecureJoin`, a link is followed as if the volume were the root directory.
fn read_inside(volume: &Path, path: &Path, max_bytes: usize) -> Result<Vec<u8>, Error> {
    let root = tree::open_directory(volume).with_path("open", volume)?;
    // What a privileged container has mounted inside the volume might never answer.
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
    let found = openat2(
        &root,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )
    .with_path("open", path)?;
    let mode = fstat(&found).with_path("look at", path)?.st_mode;
    if FileType::from_raw_mode(mode) != FileType::RegularFile {
        failed_precondition!("{} is not a regular file", path.display());
    }
    // Without `NONBLOCK`, a lease that the pod holds on the file would make this wait.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = open(proc_fd_path(&found), flags, Mode::empty()).with_path("open", path)?;
    let mut content = Vec::new();
    File::from(file)
        .take(max_bytes as u64)
        .read_to_end(&mut content)
        .with_path("read", path)?;
    Ok(content)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use rustix::fs::{CWD, mknodat};

    use super::*;

    #[test]
    fn only_the_start_of_a_regular_file_inside_the_volume_is_read() {
        let outside = tempfile::tempdir().unwrap();
        let volume = outside.path().join("volume");
        fs::create_dir(&volume).unwrap();
        fs::write(outside.path().join("file"), "outside").unwrap();
        fs::write(volume.join("file"), "inside").unwrap();
        File::create(volume.join("huge"))
            .unwrap()
            .set_len(1 << 36)
            .unwrap();
        mknodat(CWD, volume.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        symlink("../file", volume.join("up")).unwrap();
        symlink("/file", volume.join("rooted")).unwrap();
        symlink(outside.path().join("file"), volume.join("host")).unwrap();
        symlink("loop", volume.join("loop")).unwrap();

        let read = |path: &str| read_inside(&volume, Path::new(path), 8);
        for path in ["file", "/file", "../file", "up", "rooted"] {
            assert_eq!(read(path).unwrap(), b"inside", "{path}");
        }
        assert_eq!(read("huge").unwrap(), [0; 8]);
        for path in ["host", "loop", "fifo", ".", "absent"] {
            assert!(read(path).is_err(), "{path}");
        }
    }
}
