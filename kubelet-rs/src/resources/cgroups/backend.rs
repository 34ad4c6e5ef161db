//! The operations on the cgroup filesystem, as a trait so that tests can fake them.

use std::io;

use super::limits::CgroupLimits;

/// Paths are relative to the cgroup mount. Every method blocks.
pub(crate) trait CgroupBackend: Send + Sync {
    fn create(&self, path: &str) -> io::Result<()>;
    fn set_limits(&self, path: &str, limits: &CgroupLimits) -> io::Result<()>;
    fn remove(&self, path: &str) -> io::Result<()>;
    /// The names of a cgroup's direct children, in any hierarchy.
    fn children(&self, path: &str) -> io::Result<Vec<String>>;
}
