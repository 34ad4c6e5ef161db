//! The files of one log: `0.log`, and before it `0.log.TIME` and `0.log.TIME.gz`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use flate2::read::GzDecoder;

pub(super) const COMPRESSED: &str = "gz";
pub(super) const UNFINISHED: &str = "tmp";

pub(super) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// Everything that rotation has made of `log`, oldest first.
pub(super) fn rotated(log: &Path) -> io::Result<Vec<PathBuf>> {
    let prefix = format!("{}.", log.display());
    let mut files = Vec::new();
    for entry in fs::read_dir(log.parent().unwrap_or(log))? {
        files
            .extend(Some(entry?.path()).filter(|path| path.to_string_lossy().starts_with(&prefix)));
    }
    files.sort();
    Ok(files)
}

pub(super) fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// One open file of a log. It stays readable when it is renamed or removed.
pub(super) enum Part {
    Plain(File),
    Compressed(Box<GzDecoder<File>>),
}

impl Part {
    /// The file that is being written. Between a rename and the runtime's reopening, that is the last rotated one.
    pub(super) fn newest(log: &Path) -> io::Result<File> {
        File::open(log).or_else(|error| {
            let last = rotated(log)?
                .pop()
                .filter(|path| !has_extension(path, COMPRESSED));
            File::open(last.ok_or(error)?)
        })
    }

    /// The file that was written after this one, if there is one yet. Only the time of its last write, which
    /// compression keeps, still identifies a file that a slow reader holds.
    pub(super) fn next(&self, log: &Path) -> io::Result<Option<Self>> {
        let ours = self.file().metadata()?;
        // Opened before the listing, so that a rotation in between skips nothing.
        let Some(current) = unless_missing(File::open(log))? else {
            return Ok(None);
        };
        if current.metadata()?.ino() == ours.ino() {
            return Ok(None);
        }
        for path in unless_missing(rotated(log))?.unwrap_or_default() {
            let Some(part) = Self::open_rotated(&path)? else {
                continue;
            };
            let theirs = part.file().metadata()?;
            if theirs.ino() != ours.ino() && theirs.modified()? > ours.modified()? {
                return Ok(Some(part));
            }
        }
        Ok(Some(Self::Plain(current)))
    }

    fn open_rotated(path: &Path) -> io::Result<Option<Self>> {
        let compressed = |path: &Path| {
            File::open(path).map(|file| Self::Compressed(Box::new(GzDecoder::new(file))))
        };
        if has_extension(path, UNFINISHED) {
            Ok(None)
        } else if has_extension(path, COMPRESSED) {
            unless_missing(compressed(path))
        } else {
            unless_missing(
                File::open(path)
                    .map(Self::Plain)
                    .or_else(|_| compressed(&path.with_added_extension(COMPRESSED))),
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

impl Read for Part {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(file) => file.read(buffer),
            Self::Compressed(decoder) => decoder.read(buffer),
        }
    }
}
