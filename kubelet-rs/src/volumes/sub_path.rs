//! `subPath`: shows a container one part of a volume.
//!
//! Another container may swap links in the volume at any moment. So the runtime never gets a path into the volume:
//! the kernel opens the part without leaving the volume, and that descriptor is mounted where no container can write.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, chmod, fstat, mkdirat, openat2, stat};
use rustix::io::Errno;

use super::error::{Error, FileResult, unmet};
use super::host::{self, mounts, path_of, tree};

pub(super) fn mount(volume: &Path, inside: &Path, target: &Path) -> Result<(), Error> {
    let source = open_or_create(volume, inside)?;
    let wanted = fstat(&source).at("look at", inside)?;
    if stat(target).is_ok_and(|shown| tree::is_same_file(&shown, &wanted)) {
        return Ok(());
    }
    // What an earlier start mounted may be gone by now, as a ConfigMap's file is after an edit.
    if mounts::is_mount_point(target)? {
        mounts::unmount_all(target)?;
    }
    tree::remove(target)?;
    if tree::is_folder(&wanted) {
        host::make_folder(target)
    } else {
        host::make_file(target)
    }?;
    mounts::bind(&path_of(&source), target)
}

/// Opens `inside` within the volume. Folders that are missing are made, with the mode of the volume's root.
pub(super) fn open_or_create(volume: &Path, inside: &Path) -> Result<OwnedFd, Error> {
    if !inside
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    {
        unmet!("subPath {inside:?} must be relative and must not contain \"..\"");
    }
    let volume = fs::canonicalize(volume).at("resolve", volume)?;
    let root = tree::open_folder(&volume).at("open", &volume)?;
    let mode = Mode::from_raw_mode(fstat(&root).at("look at", &volume)?.st_mode);
    let mut current = root.try_clone().at("open", &volume)?;
    let mut path = PathBuf::from(&volume);
    for part in inside.iter() {
        path.push(part);
        if fs::symlink_metadata(&path)
            .if_found("look at", &path)?
            .is_none()
        {
            make_folder(&current, Path::new(part), mode).at("create", &path)?;
        }
        // Links are followed by name first, since one that is absolute may stay inside too. The kernel then refuses
        // every link, so a swap between the two steps makes it fail.
        let resolved = fs::canonicalize(&path).at("resolve", &path)?;
        let Ok(relative) = resolved.strip_prefix(&volume) else {
            unmet!("subPath {inside:?} leads out of its volume")
        };
        current = open_beneath(&root, &Path::new(".").join(relative)).at("open", &path)?;
    }
    Ok(current)
}

fn open_beneath(folder: &OwnedFd, path: &Path) -> Result<OwnedFd, Errno> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    openat2(
        folder,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        resolve,
    )
}

fn make_folder(parent: &OwnedFd, name: &Path, mode: Mode) -> Result<(), Errno> {
    match mkdirat(parent, name, mode) {
        Err(Errno::EXIST) => return Ok(()),
        other => other?,
    }
    // The umask has taken bits away.
    let folder = open_beneath(parent, name)?;
    if tree::is_folder(&fstat(&folder)?) {
        chmod(path_of(&folder), mode)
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

    fn opened(volume: &Path, inside: &str) -> Result<PathBuf, Error> {
        open_or_create(volume, Path::new(inside)).map(|file| fs::read_link(path_of(&file)).unwrap())
    }

    #[test]
    fn missing_folders_get_the_mode_of_the_volume() {
        let volume = tempfile::tempdir().unwrap();
        host::set_mode(volume.path(), 0o2777).unwrap();
        let path = opened(volume.path(), "./a/b").unwrap();
        assert_eq!(path, volume.path().join("a/b"));
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o7777, 0o2777);
    }

    #[test]
    fn links_are_followed_only_within_the_volume() {
        let (volume, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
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
    fn swapping_a_folder_for_a_link_never_leads_out() {
        let (volume, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (folder, link) = (opened(volume.path(), "a").unwrap(), volume.path().join("b"));
        symlink(outside.path(), &link).unwrap();
        let done = AtomicBool::new(false);
        let paths: Vec<_> = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    renameat_with(CWD, &folder, CWD, &link, RenameFlags::EXCHANGE).unwrap();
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
