//! A cgroup can be read whatever its files hold, and the usage does not depend on how much is read.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use tempfile::TempDir;

use super::cgroup::{Extent, Hierarchy};
use super::network;

const FILES: &str = "cpu.stat cpu.max cpu.pressure cpu.cfs_quota_us cpuacct.usage cpuacct.stat memory.stat memory.max \
    memory.usage_in_bytes io.stat blkio.throttle.io_serviced_recursive blkio.throttle.io_service_bytes_recursive";

/// One folder is every controller's, and one text is every file's.
static ROOT: LazyLock<TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().expect("a temporary folder");
    let controllers = ["cpu", "cpuacct", "memory", "blkio"].map(|name| (".", name));
    for (target, name) in FILES
        .split(' ')
        .map(|name| ("text", name))
        .chain(controllers)
    {
        symlink(target, root.path().join(name)).expect("a link");
    }
    root
});

pub(crate) fn check(text: &[u8]) {
    fs::write(ROOT.path().join("text"), text).expect("room for a file");
    for is_unified in [false, true] {
        let mut hierarchy = Hierarchy::at(ROOT.path());
        hierarchy.is_unified = is_unified;
        let [usage, all] = [Extent::Usage, Extent::Everything]
            .map(|extent| hierarchy.read("/", extent).expect("it"));
        assert_eq!(
            (usage.cpu.total, usage.memory.working_set()),
            (all.cpu.total, all.memory.working_set())
        );
    }
    let text = String::from_utf8_lossy(text);
    assert!(
        text.lines()
            .filter_map(network::interface)
            .all(|interface| interface.name != "lo")
    );
}
