//! Walks over folders that containers have written to.
//!
//! Such a tree may hold links to anywhere, mounts, and more levels than a path or a stack has room for. So the walk
//! goes by descriptor, follows no link, enters no mount, and keeps one folder open at a time.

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

use crate::volumes::error::{Error, FileResult, unmet};

const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

pub(super) struct Entry<'a> {
    parent: &'a OwnedFd,
    name: &'a OsStr,
    /// `None` for a mount point.
    pub(super) file: Option<(&'a OwnedFd, &'a Stat)>,
}

struct Level {
    name: OsString,
    stat: Stat,
    unvisited: Vec<OsString>,
}

pub(super) fn split(path: &Path) -> Result<(&Path, &OsStr), Error> {
    let Some(parts) = path.parent().zip(path.file_name()) else {
        unmet!("{} names no file", path.display())
    };
    Ok(parts)
}

pub(crate) fn open_folder(path: &Path) -> Result<OwnedFd, Errno> {
    rustix::fs::open(path, FOLDER | OFlags::PATH, Mode::empty())
}

/// Opens the entry itself, even if it is a link. Fails with `EXDEV` on a mount point.
pub(super) fn open_entry(folder: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    openat2(
        folder,
        name,
        OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_XDEV,
    )
}

pub(crate) fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

pub(crate) fn is_same_file(one: &Stat, other: &Stat) -> bool {
    (one.st_dev, one.st_ino) == (other.st_dev, other.st_ino)
}

/// Visits the entries `names` of `folder` and all below them, a folder after its contents.
pub(super) fn walk(
    mut folder: OwnedFd,
    names: Vec<OsString>,
    mut visit: impl FnMut(Entry) -> io::Result<()>,
) -> io::Result<()> {
    let mut level = Level {
        name: OsString::new(),
        stat: fstat(&folder)?,
        unvisited: names,
    };
    let mut above = Vec::new();
    loop {
        let Some(name) = level.unvisited.pop() else {
            let Some(upper): Option<Level> = above.pop() else {
                return Ok(());
            };
            let parent = openat(&folder, "..", FOLDER | OFlags::PATH, Mode::empty())?;
            if !is_same_file(&fstat(&parent)?, &upper.stat) {
                return Err(io::Error::other(format!(
                    "{:?} was moved meanwhile",
                    level.name
                )));
            }
            visit(Entry {
                parent: &parent,
                name: &level.name,
                file: Some((&folder, &level.stat)),
            })?;
            (folder, level) = (parent, upper);
            continue;
        };
        match open_entry(&folder, &name).and_then(|file| Ok((fstat(&file)?, file))) {
            Ok((stat, file)) if is_folder(&stat) => {
                above.push(std::mem::replace(
                    &mut level,
                    Level {
                        name,
                        stat,
                        unvisited: list(&file)?,
                    },
                ));
                folder = file;
            }
            Ok((stat, file)) => visit(Entry {
                parent: &folder,
                name: &name,
                file: Some((&file, &stat)),
            })?,
            Err(Errno::XDEV) => visit(Entry {
                parent: &folder,
                name: &name,
                file: None,
            })?,
            Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

pub(super) fn list(folder: &OwnedFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::new(openat(folder, ".", FOLDER, Mode::empty())?)? {
        let name = OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned();
        if name != "." && name != ".." {
            names.push(name);
        }
    }
    Ok(names)
}

/// Removes a file or a tree, if it exists. Stops with an error at a mount point.
pub(crate) fn remove(path: &Path) -> Result<(), Error> {
    let (folder, name) = split(path)?;
    let Some(folder) = open_folder(folder).if_found("open", folder)? else {
        return Ok(());
    };
    let unlink = |entry: Entry| match entry.file {
        Some((_, stat)) if is_folder(stat) => {
            Ok(unlinkat(entry.parent, entry.name, AtFlags::REMOVEDIR)?)
        }
        Some(_) => Ok(unlinkat(entry.parent, entry.name, AtFlags::empty())?),
        None => Err(io::Error::other(format!(
            "something is still mounted on {:?}",
            entry.name
        ))),
    };
    walk(folder, vec![name.to_owned()], unlink).at("remove", path)
}

/// The bytes on disk and the inodes of a tree. A file with several names counts once.
pub(crate) fn disk_usage(path: &Path) -> Result<(u64, u64), Error> {
    let (folder, name) = split(path)?;
    let (mut bytes, mut inodes, mut linked) = (0, 0, HashSet::new());
    let count = |entry: Entry| {
        if let Some((_, stat)) = entry.file
            && (is_folder(stat) || stat.st_nlink < 2 || linked.insert(stat.st_ino))
        {
            bytes += stat.st_blocks.unsigned_abs() * 512;
            inodes += 1;
        }
        Ok(())
    };
    walk(
        open_folder(folder).at("open", folder)?,
        vec![name.to_owned()],
        count,
    )
    .at("measure", path)?;
    Ok((bytes, inodes))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn removal_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let (kept, doomed) = (root.path().join("kept"), root.path().join("doomed"));
        fs::create_dir_all(doomed.join("a/b")).unwrap();
        fs::create_dir(&kept).unwrap();
        fs::write(kept.join("data"), "x").unwrap();
        std::os::unix::fs::symlink(&kept, doomed.join("a/link")).unwrap();
        remove(&doomed).unwrap();
        assert!(!doomed.exists());
        assert!(kept.join("data").exists());
        remove(&doomed.join("missing")).unwrap();
    }

    #[test]
    fn removal_copes_with_a_tree_deeper_than_any_path() {
        let root = tempfile::tempdir().unwrap();
        let mut folder = open_folder(root.path()).unwrap();
        for _ in 0..3000 {
            rustix::fs::mkdirat(&folder, "deep", Mode::RWXU).unwrap();
            folder = open_entry(&folder, OsStr::new("deep")).unwrap();
        }
        drop(folder);
        remove(&root.path().join("deep")).unwrap();
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
    }
}
