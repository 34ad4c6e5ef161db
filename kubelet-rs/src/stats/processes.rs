//! Counts what the processes of a cgroup hold. Everything here blocks.

use std::fs;

use super::kernel_file::KernelFile;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Processes {
    pub(super) count: usize,
    pub(super) file_descriptors: u64,
    pub(super) sockets: u64,
    /// The soft limit of the first process.
    pub(super) max_open_files: Option<u64>,
}

impl Processes {
    pub(super) fn read(pids: &[u32]) -> Self {
        let mut total = Self {
            count: pids.len(),
            max_open_files: pids.first().and_then(|pid| max_open_files(*pid)),
            ..Self::default()
        };
        let directories = pids
            .iter()
            .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")));
        for descriptor in directories.flatten().flatten() {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            total.file_descriptors += 1;
            total.sockets += u64::from(target.to_string_lossy().starts_with("socket:"));
        }
        total
    }
}

fn max_open_files(pid: u32) -> Option<u64> {
    let limits = KernelFile::read(format!("/proc/{pid}/limits"));
    let values = limits.line_after("Max open files")?;
    values.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sockets_are_among_the_descriptors() {
        let _pair = std::os::unix::net::UnixStream::pair().unwrap();
        let own = Processes::read(&[std::process::id()]);
        assert!(own.sockets >= 2 && own.file_descriptors > own.sockets);
        assert!(own.max_open_files > Some(0));
    }
}
