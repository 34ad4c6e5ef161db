//! Cgroups in memory, so that the machine's own are left alone.

use std::io;

use super::world::SharedWorld;
use crate::resources::cgroups::{CgroupBackend, CgroupLimits};

impl CgroupBackend for SharedWorld {
    fn create(&self, path: &str) -> io::Result<()> {
        self.lock().cgroups.entry(path.to_owned()).or_default();
        Ok(())
    }

    fn set_limits(&self, path: &str, limits: &CgroupLimits) -> io::Result<()> {
        let mut world = self.lock();
        let memory_limits = world.cgroups.get_mut(path).ok_or(io::ErrorKind::NotFound)?;
        memory_limits.extend(limits.memory);
        memory_limits.dedup();
        Ok(())
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.lock().cgroups.remove(path);
        Ok(())
    }

    fn children(&self, path: &str) -> io::Result<Vec<String>> {
        let world = self.lock();
        let split = world
            .cgroups
            .keys()
            .filter_map(|cgroup| cgroup.rsplit_once('/'));
        let children = split.filter(|(parent, _)| *parent == path);
        Ok(children.map(|(_, name)| name.to_owned()).collect())
    }
}
