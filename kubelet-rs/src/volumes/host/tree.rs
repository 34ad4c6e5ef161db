//! Walks directory trees that containers have written to.
//!
//! Such a tree can contain symlinks to anywhere, mount points, and more levels than fit in a path or on the stack.
//! So the walk uses descriptors, follows no symlinks, crosses no mount points, and keeps one directory open at a
//! time.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, Stat, fstat, openat, openat2, unlinkat,
};
use rustix::io::Errno;

use crate::volumes::error::{Error, FileResult, failed_precondition};

const DIRECTORY_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

pub(super) struct VisitedFile<'a> {
    parent: &'a OwnedFd,
    name: &'a OsStr,
    /// `None` for a mount point.
    pub(super) file: Option<(&'a OwnedFd, &'a Stat)>,
}

/// A directory between the root of the walk and the current file.
struct Level {
    name: OsString,
    stat: Stat,
    unvisited: Vec<OsString>,
}

pub(super) fn split(path: &Path) -> Result<(&Path, &OsStr), Error> {
    let Some(parts) = path.parent().zip(path.file_name()) else {
        failed_precondition!("{} names no file", path.display())
    };
    Ok(parts)
}

pub(crate) fn open_directory(path: &Path) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, DIRECTORY_FLAGS | OFlags::PATH, Mode::empty())
}

/// Opens the entry itself, even if it is a link. Fails with `EXDEV` on a mount point.
pub(super) fn open_entry(directory: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    openat2(
        directory,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_XDEV,
    )
}

pub(crate) fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

pub(crate) fn is_same_file(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

/// Visits the entries `names` of `directory` and everything below them. A directory is visited after its contents.
pub(super) fn walk(
    mut directory: OwnedFd,
    names: Vec<OsString>,
    mut visit: impl FnMut(VisitedFile) -> io::Result<()>,
) -> io::Result<()> {
    let mut level = Level {
        name: OsString::new(),
        stat: fstat(&directory)?,
        unvisited: names,
    };
    let mut ancestors = Vec::new();
    loop {
        let Some(name) = level.unvisited.pop() else {
            let Some(parent_level): Option<Level> = ancestors.pop() else {
                return Ok(());
            };
            let parent = openat(
                &directory,
                "..",
                DIRECTORY_FLAGS | OFlags::PATH,
                Mode::empty(),
            )?;
            if !is_same_file(&fstat(&parent)?, &parent_level.stat) {
                return Err(io::Error::other(format!(
                    "{:?} was moved meanwhile",
                    level.name
                )));
            }
            visit(VisitedFile {
                parent: &parent,
                name: &level.name,
                file: Some((&directory, &level.stat)),
            })?;
            directory = parent;
            level = parent_level;
            continue;
        };
        match open_entry(&directory, &name).and_then(|file| Ok((fstat(&file)?, file))) {
            Ok((stat, file)) if is_directory(&stat) => {
                let child = Level {
                    name,
                    stat,
                    unvisited: list(&file)?,
                };
                ancestors.push(std::mem::replace(&mut level, child));
                directory = file;
            }
            Ok((stat, file)) => visit(VisitedFile {
                parent: &directory,
                name: &name,
                file: Some((&file, &stat)),
            })?,
            Err(Errno::XDEV) => visit(VisitedFile {
                parent: &directory,
                name: &name,
                file: None,
            })?,
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

pub(super) fn list(directory: &OwnedFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::new(openat(directory, ".", DIRECTORY_FLAGS, Mode::empty())?)? {
        let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        if name != "." && name != ".." {
            names.push(name);
        }
    }
    Ok(names)
}

/// Removes a file or a tree, if it exists. Stops with an error at a mount point.
pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    let (directory, name) = split(path)?;
    let Some(directory) = open_directory(directory).if_found("open", directory)? else {
        return Ok(());
    };
    let unlink = |entry: VisitedFile| match entry.file {
        Some((_, stat)) if is_directory(stat) => {
            Ok(unlinkat(entry.parent, entry.name, AtFlags::REMOVEDIR)?)
        }
        Some(_) => Ok(unlinkat(entry.parent, entry.name, AtFlags::empty())?),
        None => Err(io::Error::other(format!(
            "something is still mounted on {:?}",
            entry.name
        ))),
    };
    walk(directory, vec![name.to_owned()], unlink).with_path("remove", path)
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DiskUsage {
    pub(crate) bytes: u64,
    pub(crate) inodes: u64,
}

/// The bytes on disk and the inodes of a tree. A file with several hard links counts once.
pub(crate) fn disk_usage(path: &Path) -> Result<DiskUsage, Error> {
    let (directory, name) = split(path)?;
    let mut bytes = 0;
    let mut inodes = 0;
    let mut hard_links = HashSet::new();
    let count = |entry: VisitedFile| {
        if let Some((_, stat)) = entry.file
            && (is_directory(stat) || stat.st_nlink < 2 || hard_links.insert(stat.st_ino))
        {
            bytes += stat.st_blocks.unsigned_abs() * BLOCK_BYTES;
            inodes += 1;
        }
        Ok(())
    };
    walk(
        open_directory(directory).with_path("open", directory)?,
        vec![name.to_owned()],
        count,
    )
    .with_path("measure", path)?;
    Ok(DiskUsage { bytes, inodes })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn removal_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let kept = root.path().join("kept");
        let removed = root.path().join("removed");
        fs::create_dir_all(removed.join("a/b")).unwrap();
        fs::create_dir(&kept).unwrap();
        fs::write(kept.join("data"), "x").unwrap();
        std::os::unix::fs::symlink(&kept, removed.join("a/link")).unwrap();
        remove(&removed).unwrap();
        assert!(!removed.exists());
        assert!(kept.join("data").exists());
        remove(&removed.join("missing")).unwrap();
    }

    #[test]
    fn a_tree_deeper_than_path_max_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let mut directory = open_directory(root.path()).unwrap();
        for _ in 0..3000 {
            rustix::fs::mkdirat(&directory, "deep", Mode::RWXU).unwrap();
            directory = open_entry(&directory, OsStr::new("deep")).unwrap();
        }
        drop(directory);
        remove(&root.path().join("deep")).unwrap();
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
