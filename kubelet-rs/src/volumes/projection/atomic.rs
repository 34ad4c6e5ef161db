//! Replaces all of a volume's files in one step.
//!
//! ```text
//! ..2025_01_31_12_00_00.123/key   one version of the files
//! ..data -> ..2025_01_31_…        swapped by rename; programs watch for that
//! key -> ..data/key               a link per top-level name
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, chown, symlink};
use std::path::{Component, Path, PathBuf};

use crate::volumes::error::{Error, FileResult, unmet};
use crate::volumes::host::ownership::FsGroup;
use crate::volumes::host::{names_in, set_mode, tree};

const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

pub(super) type Files = BTreeMap<PathBuf, File>;

pub(super) struct File {
    pub(super) data: Vec<u8>,
    pub(super) mode: u32,
    pub(super) user: Option<u32>,
}

impl File {
    pub(super) fn new(data: Vec<u8>, mode: i32) -> Self {
        Self {
            data,
            mode: mode.cast_unsigned() & 0o777,
            user: None,
        }
    }
}

pub(super) fn is_written(volume: &Path) -> bool {
    volume.join(CURRENT).exists()
}

/// Writes nothing if the files are there already, and completes whatever a crash interrupted.
/// Returns whether it has replaced other files.
pub(super) fn write(volume: &Path, files: &Files, group: Option<FsGroup>) -> Result<bool, Error> {
    let top_names = files
        .keys()
        .map(|path| top_name(path))
        .collect::<Result<BTreeSet<_>, _>>()?;
    let current = volume.join(CURRENT);
    let before = fs::read_link(&current).if_found("read", &current)?;
    let version = match before.clone() {
        Some(version) if holds(&volume.join(&version), files) => version,
        _ => {
            let version = write_version(volume, files, group)?;
            let next = volume.join(NEXT);
            tree::remove(&next)?;
            symlink(&version, &next).at("create", &next)?;
            fs::rename(&next, &current).at("replace", &current)?;
            version
        }
    };
    let present = names_in(volume)?;
    for name in top_names
        .iter()
        .filter(|name| !present.iter().any(|other| other == *name))
    {
        let link = volume.join(name);
        symlink(Path::new(CURRENT).join(name), &link).at("create", &link)?;
    }
    for name in present
        .iter()
        .filter(|name| *name != CURRENT && version != Path::new(name))
    {
        let path = volume.join(name);
        // Real folders among the links are the mount points of nested volumes.
        if name.starts_with("..") || (path.is_symlink() && !top_names.contains(name.as_str())) {
            tree::remove(&path)?;
        }
    }
    Ok(before.is_some_and(|before| before != version))
}

fn top_name(path: &Path) -> Result<&str, Error> {
    let is_inside = path
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    match path
        .iter()
        .find(|part| *part != ".")
        .and_then(|part| part.to_str())
    {
        Some(name) if is_inside && !name.starts_with("..") => Ok(name),
        _ => {
            unmet!("the path {path:?} must be relative, and must not contain or start with \"..\"")
        }
    }
}

fn holds(version: &Path, files: &Files) -> bool {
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

/// The folder stays closed until its files have their modes and owners.
fn write_version(volume: &Path, files: &Files, group: Option<FsGroup>) -> Result<PathBuf, Error> {
    let prefix = jiff::Timestamp::now()
        .strftime("..%Y_%m_%d_%H_%M_%S.")
        .to_string();
    let version = tempfile::Builder::new()
        .prefix(&prefix)
        .tempdir_in(volume)
        .at("create a folder in", volume)?;
    set_mode(version.path(), 0o700)?;
    for (name, file) in files {
        // Without a slash at its end, which the API allows.
        let path: PathBuf = version.path().join(name).components().collect();
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| *folder != version.path());
        for folder in folders
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .filter(|folder| !folder.exists())
        {
            fs::create_dir(folder).at("create", folder)?;
            set_mode(folder, 0o755)?;
        }
        let opened = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&path);
        opened
            .and_then(|mut opened| opened.write_all(&file.data))
            .at("write", &path)?;
        if file.user.is_some() {
            chown(&path, file.user, None).at("set the owner of", &path)?;
        }
        set_mode(&path, file.mode)?;
    }
    set_mode(version.path(), 0o755)?;
    group.map(|group| group.apply(version.path())).transpose()?;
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
        let mut names = names_in(volume).unwrap();
        names.sort();
        assert_eq!(
            volume.join(CURRENT).read_link().unwrap(),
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
        let version = volume.join(CURRENT).read_link().unwrap();
        fs::remove_file(volume.join("a")).unwrap();
        fs::create_dir(volume.join("..2000_01_01_00_00_00.1")).unwrap();
        symlink("..2000_01_01_00_00_00.1", volume.join(NEXT)).unwrap();
        put(volume, &[("a", "1")]).unwrap();
        assert_eq!(visible(volume), ["a"]);
        assert_eq!(volume.join(CURRENT).read_link().unwrap(), version);
    }

    #[test]
    fn a_path_cannot_leave_the_volume_or_take_a_reserved_name() {
        let volume = tempfile::tempdir().unwrap();
        for path in ["", "/a", "../a", "a/../../b", "..data", "./..data"] {
            assert!(put(volume.path(), &[(path, "x")]).is_err(), "{path}");
        }
        assert_eq!(names_in(volume.path()).unwrap(), [""; 0]);
    }
}
