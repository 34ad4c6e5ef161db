//! The operations on the cgroup filesystem, as a trait so that tests can fake them.

use std::io;

use super::limits::CgroupLimits;
use crate::machine::memory_qos::MemoryControls;

/// Paths are relative to the cgroup mount. Every method blocks.
pub(crate) trait CgroupBackend: Send + Sync {
    fn create(&self, path: &str) -> io::Result<()>;
    fn set_limits(&self, path: &str, limits: &CgroupLimits) -> io::Result<()>;
    /// In bytes, including the page cache.
    fn memory_usage(&self, path: &str) -> io::Result<i64>;
    /// Only for cgroup v2.
    fn memory_controls(&self, path: &str) -> io::Result<MemoryControls>;
    fn remove(&self, path: &str) -> io::Result<()>;
    /// The names of a cgroup's direct children, in any hierarchy.
    fn children(&self, path: &str) -> io::Result<Vec<String>>;
}
