//! The files of one container log: the current `0.log`, and the rotated `0.log.TIME` and `0.log.TIME.gz`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use flate2::read::GzDecoder;

pub(super) const GZIP_EXTENSION: &str = "gz";
pub(super) const TEMPORARY_EXTENSION: &str = "tmp";

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// The rotated files of `log`, including temporary ones, oldest first.
pub(super) fn rotated(log: &Path) -> io::Result<Vec<PathBuf>> {
    let prefix = format!("{}.", log.display());
    let mut files = Vec::new();
    for entry in fs::read_dir(log.parent().unwrap_or(log))? {
        let path = entry?.path();
        if path.to_string_lossy().starts_with(&prefix) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

pub(super) fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// One open file of a log. It stays readable when it is renamed or removed.
pub(super) enum LogFile {
    Plain(File),
    Compressed(Box<GzDecoder<File>>),
}

impl LogFile {
    /// Opens the file that the runtime writes to. During a rotation, until `ReopenContainerLog`, that is the last
    /// rotated one.
    pub(super) fn open_newest(log: &Path) -> io::Result<File> {
        File::open(log).or_else(|error| {
            let last = rotated(log)?
                .pop()
                .filter(|path| !has_extension(path, GZIP_EXTENSION));
            File::open(last.ok_or(error)?)
        })
    }

    /// Opens the file that follows this one, if there is one yet. This file may have been renamed, compressed or
    /// removed meanwhile, so the order comes from modification times, which compression preserves.
    pub(super) fn open_next(&self, log: &Path) -> io::Result<Option<Self>> {
        let this_file = self.file().metadata()?;
        // Open the current file before listing the rotated ones, so that a rotation in between skips no file.
        let Some(current) = ignore_not_found(File::open(log))? else {
            return Ok(None);
        };
        if current.metadata()?.ino() == this_file.ino() {
            return Ok(None);
        }
        for path in ignore_not_found(rotated(log))?.unwrap_or_default() {
            let Some(candidate) = Self::open_rotated(&path)? else {
                continue;
            };
            let metadata = candidate.file().metadata()?;
            if metadata.ino() != this_file.ino() && metadata.modified()? > this_file.modified()? {
                return Ok(Some(candidate));
            }
        }
        Ok(Some(Self::Plain(current)))
    }

    fn open_rotated(path: &Path) -> io::Result<Option<Self>> {
        let compressed = |path: &Path| {
            File::open(path).map(|file| Self::Compressed(Box::new(GzDecoder::new(file))))
        };
        if has_extension(path, TEMPORARY_EXTENSION) {
            Ok(None)
        } else if has_extension(path, GZIP_EXTENSION) {
            ignore_not_found(compressed(path))
        } else {
            ignore_not_found(
                File::open(path)
                    .map(Self::Plain)
                    .or_else(|_| compressed(&path.with_added_extension(GZIP_EXTENSION))),
            )
        }
    }

    /// When it was last written or renamed.
    pub(super) fn changed_at(&self) -> io::Result<SystemTime> {
        let metadata = self.file().metadata()?;
        let since_epoch = std::time::Duration::new(
            metadata.ctime().unsigned_abs(),
            metadata.ctime_nsec() as u32,
        );
        Ok(SystemTime::UNIX_EPOCH + since_epoch)
    }

    fn file(&self) -> &File {
        match self {
            Self::Plain(file) => file,
            Self::Compressed(decoder) => decoder.get_ref(),
        }
    }
}

impl Read for LogFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(file) => file.read(buffer),
            Self::Compressed(decoder) => decoder.read(buffer),
        }
    }
}
