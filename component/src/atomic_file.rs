//! Writes a file atomically: readers, and the node after a crash, see either the old content or the new.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// As [`write`], and the new content has outlasted any power cut by the time that it returns.
pub fn write_durably(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    write(path, content, mode)?;
    fs::File::open(path.parent().unwrap_or(path))?.sync_all()
}

pub fn write(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(directory)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
