//! The node's limit on process IDs, and how many are in use.

use std::path::Path;

use jiff::Timestamp;

use super::kernel_file::KernelFile;
use super::summary::RlimitStats;

/// As upstream's `pidlimit.Stats`. Each thread takes a PID, so the lower of the kernel's two limits applies.
pub(super) fn read() -> Option<RlimitStats> {
    let sysctl = |name| KernelFile::read(Path::new("/proc/sys/kernel").join(name)).number();
    let maxpid = ["pid_max", "threads-max"]
        .into_iter()
        .filter_map(sysctl)
        .min()?;
    // The fourth field is `RUNNABLE/TOTAL` threads.
    let loadavg = KernelFile::read("/proc/loadavg");
    let (_, from_total) = loadavg.text().split_once('/')?;
    let curproc = from_total.split(' ').next()?.parse().ok()?;
    Some(RlimitStats {
        time: Timestamp::now(),
        maxpid,
        curproc,
    })
}
