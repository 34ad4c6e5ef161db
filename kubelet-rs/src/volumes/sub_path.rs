//! `subPath`: mounts one file or directory of a volume into a container.
//!
//! Another container can replace symlinks in the volume at any time, so the runtime never gets a path inside the
//! volume. We open the file with `openat2`, which cannot leave the volume, and bind-mount the descriptor outside
//! it.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, chmod, fstat, mkdirat, openat2, stat};
use rustix::io::Errno;

use super::error::{Error, FileResult, failed_precondition};
use super::host::files::{self, proc_fd_path};
use super::host::{mounts, tree};
use crate::spec::validation::is_descending_path;

pub(super) fn mount(volume: &Path, sub_path: &Path, target: &Path) -> Result<(), Error> {
    let source = open_or_create(volume, sub_path)?;
    let source_stat = fstat(&source).with_path("look at", sub_path)?;
    if stat(target).is_ok_and(|target_stat| tree::is_same_file(&target_stat, &source_stat)) {
        return Ok(());
    }
    // The file mounted for an earlier start may have been replaced, as happens when a ConfigMap is edited.
    if mounts::is_mount_point(target)? {
        mounts::unmount_all(target)?;
    }
    tree::remove(target)?;
    if tree::is_directory(&source_stat) {
        files::create_dir_all(target)?;
    } else {
        files::create_file(target)?;
    }
    mounts::bind(&proc_fd_path(&source), target)
}

pub(super) fn require_descending(sub_path: &Path) -> Result<(), Error> {
    if !is_descending_path(sub_path) {
        failed_precondition!("subPath {sub_path:?} must be relative and must not contain \"..\"");
    }
    Ok(())
}

/// Opens `sub_path` within the volume. Creates missing directories with the mode of the volume's root.
pub(super) fn open_or_create(volume: &Path, sub_path: &Path) -> Result<OwnedFd, Error> {
    require_descending(sub_path)?;
    let volume = fs::canonicalize(volume).with_path("resolve", volume)?;
    let root = tree::open_directory(&volume).with_path("open", &volume)?;
    let mode = Mode::from_raw_mode(fstat(&root).with_path("look at", &volume)?.st_mode);
    let mut current = root.try_clone().with_path("open", &volume)?;
    let mut path = PathBuf::from(&volume);
    for part in sub_path.iter() {
        path.push(part);
        if fs::symlink_metadata(&path)
            .if_found("look at", &path)?
            .is_none()
        {
            create_dir_at(&current, Path::new(part), mode).with_path("create", &path)?;
        }
        // Resolve symlinks by path first, because an absolute one may still point inside the volume. `open_beneath`
        // then refuses all symlinks, so it fails if one was swapped in between the two steps.
        let resolved = fs::canonicalize(&path).with_path("resolve", &path)?;
        let Ok(relative) = resolved.strip_prefix(&volume) else {
            failed_precondition!("subPath {sub_path:?} leads out of its volume")
        };
        current = open_beneath(&root, &Path::new(".").join(relative)).with_path("open", &path)?;
    }
    Ok(current)
}

fn open_beneath(directory: &OwnedFd, path: &Path) -> Result<OwnedFd, Errno> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    openat2(
        directory,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )
}

fn create_dir_at(parent: &OwnedFd, name: &Path, mode: Mode) -> Result<(), Errno> {
    match mkdirat(parent, name, mode) {
        Err(Errno::EXIST) => return Ok(()),
        other => other?,
    }
    // Restore the bits that the umask removed.
    let directory = open_beneath(parent, name)?;
    if tree::is_directory(&fstat(&directory)?) {
        chmod(proc_fd_path(&directory), mode)
    } else {
        Err(Errno::NOTDIR)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::sync::atomic::{AtomicBool, Ordering};

    use rustix::fs::{CWD, RenameFlags, renameat_with};

    use super::*;

    fn opened(volume: &Path, sub_path: &str) -> Result<PathBuf, Error> {
        open_or_create(volume, Path::new(sub_path))
            .map(|file| fs::read_link(proc_fd_path(&file)).unwrap())
    }

    #[test]
    fn missing_directories_get_the_mode_of_the_volume() {
        let volume = tempfile::tempdir().unwrap();
        files::set_mode(volume.path(), 0o2777).unwrap();
        let path = opened(volume.path(), "./a/b").unwrap();
        assert_eq!(path, volume.path().join("a/b"));
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o7777, 0o2777);
    }

    #[test]
    fn links_are_followed_only_within_the_volume() {
        let volume = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        let real = opened(volume.path(), "real").unwrap();
        symlink("real", volume.path().join("relative")).unwrap();
        symlink(&real, volume.path().join("absolute")).unwrap();
        symlink(outside.path(), volume.path().join("out")).unwrap();
        assert_eq!(opened(volume.path(), "relative").unwrap(), real);
        assert_eq!(opened(volume.path(), "absolute").unwrap(), real);
        for path in ["out", "out/new", "../x", "/etc"] {
            assert!(opened(volume.path(), path).is_err(), "{path}");
        }
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }

    #[test]
    fn swapping_a_directory_for_a_symlink_never_escapes_the_volume() {
        let volume = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        let directory = opened(volume.path(), "a").unwrap();
        let link = volume.path().join("b");
        symlink(outside.path(), &link).unwrap();
        let done = AtomicBool::new(false);
        let paths: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    renameat_with(CWD, &directory, CWD, &link, RenameFlags::EXCHANGE).unwrap();
                }
            });
            let paths = std::iter::repeat_with(|| opened(volume.path(), "a/inner"))
                .flatten()
                .take(500)
                .collect();
            done.store(true, Ordering::Relaxed);
            paths
        });
        assert!(paths.iter().all(|path| path.starts_with(volume.path())));
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
