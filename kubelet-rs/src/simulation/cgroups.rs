//! Cgroups in memory, so that the machine's own are left alone.

use std::io;

use super::world::SharedWorld;
use crate::machine::memory_qos::MemoryControls;
use crate::resources::cgroups::{CgroupBackend, CgroupLimits};

impl CgroupBackend for SharedWorld {
    fn create(&self, path: &str) -> io::Result<()> {
        self.lock().cgroups.entry(path.to_owned()).or_default();
        Ok(())
    }

    fn set_limits(&self, path: &str, limits: &CgroupLimits) -> io::Result<()> {
        let usage = self.memory_usage(path)?;
        if limits.memory.is_some_and(|limit| limit < usage) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let controls = limits.memory_controls.or(self.memory_controls(path)?);
        let mut world = self.lock();
        world.memory_controls.insert(path.to_owned(), controls);
        let memory_limits = world.cgroups.get_mut(path).ok_or(io::ErrorKind::NotFound)?;
        memory_limits.extend(limits.memory);
        memory_limits.dedup();
        Ok(())
    }

    fn memory_usage(&self, path: &str) -> io::Result<i64> {
        Ok(self.lock().memory_usage.get(path).copied().unwrap_or(0))
    }

    fn memory_controls(&self, path: &str) -> io::Result<MemoryControls> {
        let controls = self.lock().memory_controls.get(path).copied();
        Ok(controls.unwrap_or(MemoryControls::KERNEL_DEFAULTS))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.lock().memory_controls.remove(path);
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
