//! The installer's files. Each is replaced atomically, and its old version is kept until the plan has ended.

use component::atomic_file;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::commands::layout::KUBELET_SERVICE;
use crate::commands::unit_file::service_values;

/// Add-ons look for a process of upstream's name.
pub(super) const PROGRAM: &str = "/usr/local/lib/kubelet-rs/kubelet";
pub(super) const UNIT_DIRECTORY: &str = "/etc/systemd/system";
/// The first line of each file that we write.
pub(super) const MARK: &str = "# Written by kubelet-rs install.";

pub(super) fn unit_path(name: &str) -> PathBuf {
    Path::new(UNIT_DIRECTORY).join(name)
}

/// The lines of [`KUBELET_SERVICE`] with these keys.
pub(super) fn service_settings(keys: &[&str]) -> String {
    let line = |key: &&str| format!("{key}={}\n", service_values(KUBELET_SERVICE, key).concat());
    keys.iter().map(line).collect()
}

pub(super) fn is_ours(path: &Path) -> bool {
    fs::read_to_string(path).is_ok_and(|text| text.starts_with(MARK))
}

pub(super) fn write(path: &Path, text: &str) -> io::Result<()> {
    atomic_file::write(path, marked(text).as_bytes(), 0o644)
}

pub(super) fn marked(text: &str) -> String {
    format!("{MARK}\n{text}")
}

pub(super) fn copy_own_program(path: &Path) -> io::Result<()> {
    atomic_file::write(path, &fs::read("/proc/self/exe")?, 0o755)
}

/// A file as it was before a step changed it.
pub(super) struct Backup {
    pub(super) path: PathBuf,
    /// A hard link, so that restoring it needs no space. `None` if there was no file.
    copy: Option<PathBuf>,
}

impl Backup {
    pub(super) fn take(path: &Path) -> io::Result<Self> {
        // Neither systemd nor k3s reads a file with this ending.
        let copy = path.with_added_extension("before");
        remove_if_present(&copy)?;
        let copy = match fs::hard_link(path, &copy) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            linked => linked.map(|()| Some(copy))?,
        };
        let path = path.to_owned();
        Ok(Self { path, copy })
    }

    pub(super) fn restore(&self) -> io::Result<()> {
        match &self.copy {
            Some(copy) => fs::rename(copy, &self.path)?,
            None => remove_if_present(&self.path)?,
        }
        // A rename does nothing if both names are links to one file.
        self.discard();
        Ok(())
    }

    /// Also removes the directory, if that leaves it empty.
    pub(super) fn discard(&self) {
        if let Some(copy) = &self.copy {
            fs::remove_file(copy).ok();
        }
        if let Some(directory) = self.path.parent() {
            fs::remove_dir(directory).ok();
        }
    }
}

pub(super) fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restoring_leaves_exactly_what_was_there() {
        let root = tempfile::tempdir().unwrap();
        let [changed, untouched, new] = ["a", "b", "sub/c"].map(|name| root.path().join(name));
        fs::write(&changed, "old").unwrap();
        fs::write(&untouched, "old").unwrap();
        let backups = [&changed, &untouched, &new].map(|path| Backup::take(path).unwrap());
        write(&changed, "new").unwrap();
        write(&new, "new").unwrap();
        for backup in backups {
            backup.restore().unwrap();
        }
        let left = fs::read_dir(&root).unwrap().flatten();
        let left: Vec<_> = left
            .map(|file| fs::read_to_string(file.path()).unwrap())
            .collect();
        assert_eq!(left, ["old", "old"]);
    }
}
