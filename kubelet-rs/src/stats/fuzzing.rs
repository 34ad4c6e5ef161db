//! Checks that a cgroup can be read whatever its files hold, and that both metric sets give the same usage.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use tempfile::TempDir;

use super::cgroup_reader::{CgroupReader, MetricSet};
use super::network;

const FILES: &str = "cpu.stat cpu.max cpu.pressure cpu.cfs_quota_us cpuacct.usage cpuacct.stat memory.stat memory.max \
    memory.usage_in_bytes io.stat blkio.throttle.io_serviced_recursive blkio.throttle.io_service_bytes_recursive";

/// A fake cgroup mount. Every controller links to the root, and every file links to the fuzzer's input.
static ROOT: LazyLock<TempDir> = LazyLock::new(|| {
    let root = tempfile::tempdir().expect("a temporary directory");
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
    for is_v2 in [false, true] {
        let mut reader = CgroupReader::new(ROOT.path());
        reader.is_v2 = is_v2;
        let [usage, all] = [MetricSet::Usage, MetricSet::All]
            .map(|metrics| reader.read("/", metrics).expect("the root cgroup"));
        assert_eq!(usage.cpu.total, all.cpu.total);
        assert_eq!(usage.memory.working_set(), all.memory.working_set());
    }
    let text = String::from_utf8_lossy(text);
    assert!(
        text.lines()
            .filter_map(network::parse_interface)
            .all(|interface| interface.name != "lo")
    );
}
