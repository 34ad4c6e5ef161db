//! `fsGroup`: gives a group access to all of a volume.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use rustix::fs::{AtFlags, FileType, Gid, Mode, Stat, chmod, chownat, fstat};

use super::{path_of, tree};
use crate::volumes::error::{Error, FileResult};

/// New files inherit the group, and the group may enter.
const FOLDER_BITS: u32 = 0o2110;

#[derive(Clone, Copy)]
pub(crate) struct FsGroup {
    pub(crate) id: u32,
    access: u32,
    only_on_root_mismatch: bool,
}

impl FsGroup {
    pub(crate) fn of(pod: &Pod) -> Option<Self> {
        let context = pod.spec.as_ref()?.security_context.as_ref()?;
        Some(Self {
            id: context.fs_group?.try_into().ok()?,
            access: 0o660,
            only_on_root_mismatch: context.fs_group_change_policy.as_deref()
                == Some("OnRootMismatch"),
        })
    }

    /// For volumes whose files we write ourselves.
    pub(crate) fn read_only(self) -> Self {
        Self {
            access: 0o440,
            only_on_root_mismatch: false,
            ..self
        }
    }

    /// The root comes last, so a root that matches proves that an earlier run was complete.
    pub(crate) fn apply(self, volume: &Path) -> Result<(), Error> {
        let apply = || {
            let root = tree::open_folder(volume)?;
            let stat = fstat(&root)?;
            if self.only_on_root_mismatch && self.matches(&stat) {
                return Ok(());
            }
            let mut failures = 0;
            tree::walk(root.try_clone()?, tree::list(&root)?, |entry| {
                failures += u64::from(
                    entry
                        .file
                        .is_some_and(|(file, stat)| !self.change(file, stat)),
                );
                Ok(())
            })?;
            failures += u64::from(!self.change(&root, &stat));
            if failures > 0 {
                tracing::warn!(volume = %volume.display(), failures, "fsGroup could not be applied to every file");
            }
            io::Result::Ok(())
        };
        apply().at("apply fsGroup to", volume)
    }

    fn mode_for(self, stat: &Stat) -> u32 {
        stat.st_mode
            | self.access
            | if tree::is_folder(stat) {
                FOLDER_BITS
            } else {
                0
            }
    }

    fn matches(self, stat: &Stat) -> bool {
        stat.st_gid == self.id && stat.st_mode == self.mode_for(stat)
    }

    /// Whether it worked.
    fn change(self, file: &OwnedFd, stat: &Stat) -> bool {
        if self.matches(stat) {
            return true;
        }
        let mut result = chownat(
            file,
            "",
            None,
            Some(Gid::from_raw(self.id)),
            AtFlags::EMPTY_PATH,
        );
        if FileType::from_raw_mode(stat.st_mode) != FileType::Symlink {
            result = result.and(chmod(
                path_of(file),
                Mode::from_raw_mode(self.mode_for(stat)),
            ));
        }
        // Some file systems have no owners, no room for this one, or read-only snapshots. Upstream runs the pod all the same.
        result
            .inspect_err(|error| tracing::debug!(%error, "a file keeps its group or its mode"))
            .is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;
    use crate::volumes::host::set_mode;

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o7777
    }

    #[test]
    fn the_group_gains_access_inside_the_volume_only() {
        let (volume, outside) = (
            tempfile::tempdir().unwrap(),
            tempfile::NamedTempFile::new().unwrap(),
        );
        let file = volume.path().join("file");
        fs::write(&file, "").unwrap();
        set_mode(&file, 0o600).unwrap();
        set_mode(volume.path(), 0o700).unwrap();
        symlink(outside.path(), volume.path().join("link")).unwrap();
        let group = FsGroup {
            id: rustix::process::getgid().as_raw(),
            access: 0o660,
            only_on_root_mismatch: true,
        };

        group.apply(volume.path()).unwrap();
        assert_eq!(
            (mode(volume.path()), mode(&file), mode(outside.path())),
            (0o2770, 0o660, 0o600)
        );

        set_mode(&file, 0o600).unwrap();
        group.apply(volume.path()).unwrap();
        assert_eq!(mode(&file), 0o600, "the root matches, so nothing is walked");
    }
}
