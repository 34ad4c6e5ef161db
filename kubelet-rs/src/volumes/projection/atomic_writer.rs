//! Replaces all of a volume's files atomically, in the layout of upstream's `AtomicWriter`.
//!
//! ```text
//! ..2025_01_31_12_00_00.123/key   one version of the files
//! ..data -> ..2025_01_31_…        replaced by a rename, which programs watch for
//! key -> ..data/key               a symlink for each top-level name
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use crate::spec::validation::is_descending_path;
use crate::volumes::error::{Error, FileResult, failed_precondition};
use crate::volumes::host::files::{list_names, set_mode};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::host::tree;

const DATA_LINK: &str = "..data";
const NEW_DATA_LINK: &str = "..data_tmp";
const PERMISSION_BITS: u32 = 0o777;
const DIRECTORY_MODE: u32 = 0o755;
const PRIVATE_DIRECTORY_MODE: u32 = 0o700;
const PRIVATE_FILE_MODE: u32 = 0o600;

pub(super) type Files = BTreeMap<PathBuf, File>;

pub(super) struct File {
    pub(super) data: Vec<u8>,
    pub(super) mode: u32,
    pub(super) owner: Option<u32>,
}

impl File {
    pub(super) fn new(data: Vec<u8>, mode: i32) -> Self {
        Self {
            data,
            mode: mode.cast_unsigned() & PERMISSION_BITS,
            owner: None,
        }
    }
}

pub(super) fn is_written(volume: &Path) -> bool {
    volume.join(DATA_LINK).exists()
}

/// Writes nothing if the files are up to date, and completes an update that a crash interrupted.
/// Returns whether it replaced an earlier version.
pub(super) fn write(volume: &Path, files: &Files, group: Option<FsGroup>) -> Result<bool, Error> {
    let top_level_names = files
        .keys()
        .map(|path| top_level_name(path))
        .collect::<Result<BTreeSet<_>, _>>()?;
    let current = volume.join(DATA_LINK);
    let previous = fs::read_link(&current).if_found("read", &current)?;
    let version = match previous.clone() {
        Some(version) if is_up_to_date(&volume.join(&version), files) => version,
        _ => {
            let version = write_version(volume, files, group)?;
            let next = volume.join(NEW_DATA_LINK);
            tree::remove(&next)?;
            symlink(&version, &next).with_path("create", &next)?;
            fs::rename(&next, &current).with_path("replace", &current)?;
            version
        }
    };
    let present = list_names(volume)?;
    for name in top_level_names
        .iter()
        .filter(|name| !present.iter().any(|other| other == *name))
    {
        let link = volume.join(name);
        symlink(Path::new(DATA_LINK).join(name), &link).with_path("create", &link)?;
    }
    for name in present
        .iter()
        .filter(|name| *name != DATA_LINK && version != Path::new(name))
    {
        let path = volume.join(name);
        // Real directories among the symlinks are the mount points of nested volumes, and must stay.
        if name.starts_with("..") || (path.is_symlink() && !top_level_names.contains(name.as_str()))
        {
            tree::remove(&path)?;
        }
    }
    Ok(previous.is_some_and(|previous| previous != version))
}

fn top_level_name(path: &Path) -> Result<&str, Error> {
    match path
        .iter()
        .find(|part| *part != ".")
        .and_then(|part| part.to_str())
    {
        Some(name) if is_descending_path(path) && !name.starts_with("..") => Ok(name),
        _ => {
            failed_precondition!(
                "the path {path:?} must be relative, and must not contain or start with \"..\""
            )
        }
    }
}

fn is_up_to_date(version: &Path, files: &Files) -> bool {
    let on_disk = walkdir::WalkDir::new(version)
        .into_iter()
        .flatten()
        .filter(|entry| entry.file_type().is_file());
    version.is_dir()
        && on_disk.count() == files.len()
        && files.iter().all(|(path, file)| {
            fs::read(version.join(path).components().as_path()).is_ok_and(|data| data == file.data)
        })
}

/// The directory is private until its files have their modes and owners.
fn write_version(volume: &Path, files: &Files, group: Option<FsGroup>) -> Result<PathBuf, Error> {
    let prefix = jiff::Timestamp::now()
        .strftime("..%Y_%m_%d_%H_%M_%S.")
        .to_string();
    let version = tempfile::Builder::new()
        .prefix(&prefix)
        .tempdir_in(volume)
        .with_path("create a directory in", volume)?;
    set_mode(version.path(), PRIVATE_DIRECTORY_MODE)?;
    for (name, file) in files {
        // Remove any trailing slash, which the API allows.
        let path: PathBuf = version.path().join(name).components().collect();
        let directories = path
            .ancestors()
            .skip(1)
            .take_while(|directory| *directory != version.path());
        for directory in directories
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .filter(|directory| !directory.exists())
        {
            fs::create_dir(directory).with_path("create", directory)?;
            set_mode(directory, DIRECTORY_MODE)?;
        }
        let opened = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(PRIVATE_FILE_MODE)
            .open(&path);
        opened
            .and_then(|mut opened| opened.write_all(&file.data))
            .with_path("write", &path)?;
        if file.owner.is_some() {
            chown(&path, file.owner, None).with_path("set the owner of", &path)?;
        }
        set_mode(&path, file.mode)?;
    }
    set_mode(version.path(), DIRECTORY_MODE)?;
    if let Some(group) = group {
        group.apply(version.path())?;
    }
    Ok(version.keep().file_name().unwrap_or_default().into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn put(volume: &Path, files: &[(&str, &str)]) -> Result<bool, Error> {
        write(
            volume,
            &files
                .iter()
                .map(|&(path, data)| (path.into(), File::new(data.into(), 0o640)))
                .collect(),
            None,
        )
    }

    fn visible(volume: &Path) -> Vec<String> {
        let mut names = list_names(volume).unwrap();
        names.sort();
        assert_eq!(
            volume.join(DATA_LINK).read_link().unwrap(),
            Path::new(&names[0])
        );
        names.split_off(2)
    }

    #[test]
    fn an_update_replaces_adds_and_removes() {
        let volume = tempfile::tempdir().unwrap();
        let volume = volume.path();
        put(volume, &[("a", "1"), ("./deep/er/b", "2")]).unwrap();
        assert_eq!(
            fs::metadata(volume.join("deep/er/b")).unwrap().mode() & 0o777,
            0o640
        );
        fs::create_dir(volume.join("nested")).unwrap();
        put(volume, &[("a", "3"), ("c", "4")]).unwrap();
        assert_eq!(visible(volume), ["a", "c", "nested"]);
        assert_eq!(fs::read_to_string(volume.join("a")).unwrap(), "3");
        put(volume, &[]).unwrap();
        assert_eq!(visible(volume), ["nested"]);
    }

    #[test]
    fn the_same_files_stay_in_place_and_a_crash_is_repaired() {
        let volume = tempfile::tempdir().unwrap();
        let volume = volume.path();
        put(volume, &[("a", "1")]).unwrap();
        let version = volume.join(DATA_LINK).read_link().unwrap();
        fs::remove_file(volume.join("a")).unwrap();
        fs::create_dir(volume.join("..2000_01_01_00_00_00.1")).unwrap();
        symlink("..2000_01_01_00_00_00.1", volume.join(NEW_DATA_LINK)).unwrap();
        put(volume, &[("a", "1")]).unwrap();
        assert_eq!(visible(volume), ["a"]);
        assert_eq!(volume.join(DATA_LINK).read_link().unwrap(), version);
    }

    #[test]
    fn a_path_cannot_leave_the_volume_or_take_a_reserved_name() {
        let volume = tempfile::tempdir().unwrap();
        for path in ["", "/a", "../a", "a/../../b", "..data", "./..data"] {
            assert!(put(volume.path(), &[(path, "x")]).is_err(), "{path}");
        }
        assert_eq!(list_names(volume.path()).unwrap(), [""; 0]);
    }
}
