//! Whether the node is short of memory, disk or process IDs, by its hard eviction thresholds.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::config::Config;
use crate::node::{Machine, threshold};

const CHECK_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Pressure {
    pub(crate) memory: bool,
    pub(crate) disk: bool,
    pub(crate) pids: bool,
}

pub(crate) fn watch_pressure(config: Arc<Config>, machine: Arc<Machine>) -> watch::Receiver<Pressure> {
    let (sender, receiver) = watch::channel(measure(&config, &machine));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(CHECK_PERIOD).await;
            let pressure = measure(&config, &machine);
            sender.send_if_modified(|known| std::mem::replace(known, pressure) != pressure);
        }
    });
    receiver
}

fn measure(config: &Config, machine: &Machine) -> Pressure {
    let is_short = |signal: &str, free: Option<i64>, capacity: i64| {
        config
            .eviction_hard
            .get(signal)
            .zip(free)
            .is_some_and(|(text, free)| capacity > 0 && free < threshold(text, capacity))
    };
    let number = |file, pick: fn(&str) -> Option<&str>| pick(&std::fs::read_to_string(file).ok()?)?.parse::<i64>().ok();
    let free_kib = number("/proc/meminfo", |text| text.split("MemAvailable:").nth(1)?.split_whitespace().next());
    let tasks = number("/proc/loadavg", |text| text.split('/').nth(1)?.split(' ').next());
    let disk = rustix::fs::statvfs(&config.root_dir).is_ok_and(|disk| {
        let [free, size, free_inodes, inodes] =
            [disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize, disk.f_ffree, disk.f_files]
                .map(u64::cast_signed);
        is_short("nodefs.available", Some(free), size) || is_short("nodefs.inodesFree", Some(free_inodes), inodes)
    });
    Pressure {
        memory: is_short("memory.available", free_kib.map(|kib| kib << 10), machine.memory()),
        pids: is_short("pid.available", tasks.map(|tasks| machine.most_pids - tasks), machine.most_pids),
        disk,
    }
}
