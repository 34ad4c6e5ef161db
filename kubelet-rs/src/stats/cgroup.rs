//! What a cgroup's files say of its use and its limits, on v1 and v2. A file that is missing reads as zero.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use walkdir::WalkDir;

use super::reading::{Cpu, DiskTraffic, Memory, Pressure, Reading, Stalls};

/// v1 writes "no limit" as the largest multiple of the page size.
const UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Debug)]
pub(super) struct Hierarchy {
    root: PathBuf,
    pub(super) is_unified: bool,
}

/// Each file costs system calls, and only cAdvisor's endpoint shows more than the usage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Extent {
    /// CPU time, memory and swap with their limits, and pressure.
    Usage,
    Everything,
}

impl Hierarchy {
    pub(super) fn at(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            is_unified: root.join("cgroup.controllers").exists(),
        }
    }

    /// Nothing, if the cgroup is gone.
    pub(super) fn read(&self, path: &str, extent: Extent) -> Option<Reading> {
        let files = Files {
            hierarchy: self,
            path,
        };
        let mut reading = if self.is_unified {
            files.usage_v2()
        } else {
            files.usage_v1()
        };
        if extent == Extent::Everything {
            reading.threads = files.number("pids", "pids.current").unwrap_or(0);
            if self.is_unified {
                files.complete_v2(&mut reading)
            } else {
                files.complete_v1(&mut reading)
            }
        }
        // Asked last, so that the zeros of a cgroup that went meanwhile are not reported.
        self.folder("memory", path).exists().then(|| Reading {
            path: path.to_owned(),
            time: Timestamp::now(),
            ..reading
        })
    }

    /// The paths of the cgroups right below this one.
    pub(super) fn children(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.folder("memory", path))
            .into_iter()
            .flatten()
            .flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders
            .map(|entry| {
                format!(
                    "{}/{}",
                    path.trim_end_matches('/'),
                    entry.file_name().display()
                )
            })
            .collect()
    }

    /// The processes in this cgroup and below it. crun puts a container's into a child of its cgroup.
    pub(super) fn processes(&self, path: &str) -> Vec<u32> {
        let folders = WalkDir::new(self.folder("memory", path))
            .into_iter()
            .flatten();
        let mut processes = Vec::new();
        for folder in folders.filter(|entry| entry.file_type().is_dir()) {
            processes.extend(
                Table::read(folder.path().join("cgroup.procs"))
                    .0
                    .lines()
                    .flat_map(str::parse::<u32>),
            );
        }
        processes
    }

    /// The cgroup of this process.
    pub(super) fn own_path(&self) -> Option<String> {
        let controller = if self.is_unified { "::" } else { ":memory:" };
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        memberships
            .lines()
            .find_map(|line| Some(line.split_once(controller)?.1.to_owned()))
    }

    fn folder(&self, controller: &str, path: &str) -> PathBuf {
        self.root
            .join(if self.is_unified { "" } else { controller })
            .join(path.trim_start_matches('/'))
    }
}

struct Files<'a> {
    hierarchy: &'a Hierarchy,
    path: &'a str,
}

impl Files<'_> {
    fn usage_v2(&self) -> Reading {
        let (cpu, stat) = (self.text("", "cpu.stat"), self.text("", "memory.stat"));
        let number = |file| self.number("", file);
        Reading {
            cpu: Cpu {
                total: Duration::from_micros(cpu.get("usage_usec")),
                user: Duration::from_micros(cpu.get("user_usec")),
                system: Duration::from_micros(cpu.get("system_usec")),
                periods: cpu.get("nr_periods"),
                throttled_periods: cpu.get("nr_throttled"),
                throttled: Duration::from_micros(cpu.get("throttled_usec")),
                ..Cpu::default()
            },
            memory: Memory {
                // The machine's root cgroup has no such file.
                usage: number("memory.current")
                    .unwrap_or(stat.get("anon").saturating_add(stat.get("file"))),
                inactive_file: stat.get("inactive_file"),
                rss: stat.get("anon"),
                cache: stat.get("file"),
                mapped_file: stat.get("file_mapped"),
                page_faults: stat.get("pgfault"),
                major_page_faults: stat.get("pgmajfault"),
                limit: number("memory.max"),
                swap: number("memory.swap.current").unwrap_or(0),
                swap_limit: number("memory.swap.max"),
                ..Memory::default()
            },
            cpu_pressure: self.text("", "cpu.pressure").pressure(),
            memory_pressure: self.text("", "memory.pressure").pressure(),
            io_pressure: self.text("", "io.pressure").pressure(),
            ..Reading::default()
        }
    }

    fn complete_v2(
        &self,
        Reading {
            cpu, memory, disks, ..
        }: &mut Reading,
    ) {
        let limit = self.text("", "cpu.max");
        let mut limit = limit.0.split_whitespace().map(|word| word.parse().ok());
        cpu.quota_microseconds = limit.next().flatten();
        cpu.period_microseconds = limit.next().flatten().unwrap_or(0);
        memory.peak = self.number("", "memory.peak").unwrap_or(0);
        memory.oom_kills = self.text("", "memory.events").get("oom_kill");
        let disk = |line: &str| {
            let [reads, writes, read_bytes, written_bytes] =
                ["rios", "wios", "rbytes", "wbytes"].map(|key| assigned(line, key));
            Some((
                line.split_once(' ')?.0.to_owned(),
                DiskTraffic {
                    reads,
                    writes,
                    read_bytes,
                    written_bytes,
                },
            ))
        };
        *disks = self
            .text("", "io.stat")
            .0
            .lines()
            .filter_map(disk)
            .collect();
    }

    fn usage_v1(&self) -> Reading {
        let (stat, bytes) = (self.text("memory", "memory.stat"), |file| {
            self.number("memory", file)
        });
        let total = Duration::from_nanos(self.number("cpuacct", "cpuacct.usage").unwrap_or(0));
        Reading {
            cpu: Cpu {
                total,
                ..Cpu::default()
            },
            memory: Memory {
                usage: bytes("memory.usage_in_bytes").unwrap_or(0),
                inactive_file: stat.get("total_inactive_file"),
                rss: stat.get("total_rss"),
                cache: stat.get("total_cache"),
                mapped_file: stat.get("total_mapped_file"),
                page_faults: stat.get("total_pgfault"),
                major_page_faults: stat.get("total_pgmajfault"),
                limit: bytes("memory.limit_in_bytes"),
                swap: stat.get("total_swap"),
                swap_limit: bytes("memory.memsw.limit_in_bytes"),
                ..Memory::default()
            },
            ..Reading::default()
        }
    }

    fn complete_v1(
        &self,
        Reading {
            cpu, memory, disks, ..
        }: &mut Reading,
    ) {
        let (throttling, ticks) = (
            self.text("cpu", "cpu.stat"),
            self.text("cpuacct", "cpuacct.stat"),
        );
        let time_in = |mode| Duration::from_millis(ticks.get(mode).saturating_mul(10));
        *cpu = Cpu {
            total: cpu.total,
            user: time_in("user"),
            system: time_in("system"),
            periods: throttling.get("nr_periods"),
            throttled_periods: throttling.get("nr_throttled"),
            throttled: Duration::from_nanos(throttling.get("throttled_time")),
            quota_microseconds: self.number("cpu", "cpu.cfs_quota_us"),
            period_microseconds: self.number("cpu", "cpu.cfs_period_us").unwrap_or(0),
        };
        memory.peak = self
            .number("memory", "memory.max_usage_in_bytes")
            .unwrap_or(0);
        memory.oom_kills = self.text("memory", "memory.oom_control").get("oom_kill");
        *disks = self.disks_v1();
    }

    fn disks_v1(&self) -> BTreeMap<String, DiskTraffic> {
        let calls = self.text("blkio", "blkio.throttle.io_serviced_recursive");
        let bytes = self.text("blkio", "blkio.throttle.io_service_bytes_recursive");
        let disk = |device: &str| {
            let (read, write) = (format!("{device} Read"), format!("{device} Write"));
            let (read_bytes, written_bytes) = (bytes.get(&read), bytes.get(&write));
            (
                device.to_owned(),
                DiskTraffic {
                    reads: calls.get(&read),
                    writes: calls.get(&write),
                    read_bytes,
                    written_bytes,
                },
            )
        };
        calls
            .0
            .lines()
            .filter_map(|line| Some(line.split_once(" Read ")?.0))
            .map(disk)
            .collect()
    }

    fn text(&self, controller: &str, file: &str) -> Table {
        Table::read(self.hierarchy.folder(controller, self.path).join(file))
    }

    /// Nothing for `max`, `-1` and v1's largest value.
    fn number(&self, controller: &str, file: &str) -> Option<u64> {
        self.text(controller, file)
            .0
            .trim()
            .parse()
            .ok()
            .filter(|number| *number < UNLIMITED)
    }
}

/// Lines of a key and a number.
pub(super) struct Table(pub(super) String);

impl Table {
    pub(super) fn read(path: impl AsRef<Path>) -> Self {
        // The kernel's files have no size to go by, and `take` keeps the library from asking for one.
        let mut text = String::with_capacity(4096);
        File::open(path)
            .and_then(|file| file.take(u64::MAX).read_to_string(&mut text))
            .ok();
        Self(text)
    }

    pub(super) fn get(&self, key: &str) -> u64 {
        self.rest(key)
            .and_then(|rest| rest.split_whitespace().next()?.parse().ok())
            .unwrap_or(0)
    }

    fn rest(&self, key: &str) -> Option<&str> {
        self.0
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))
    }

    fn pressure(&self) -> Pressure {
        let [full, some] = ["full", "some"].map(|kind| {
            let line = self.rest(kind).unwrap_or_default();
            let [avg10, avg60, avg300] =
                ["avg10", "avg60", "avg300"].map(|key| assigned(line, key));
            Stalls {
                total: assigned(line, "total"),
                avg10,
                avg60,
                avg300,
            }
        });
        Pressure { full, some }
    }
}

/// The value of `key=value` among a line's words.
fn assigned<T: std::str::FromStr + Default>(line: &str, key: &str) -> T {
    line.split(' ')
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &str)]) -> Reading {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert!(
            Hierarchy::at(root.path())
                .read("/gone", Extent::Usage)
                .is_none()
        );
        Hierarchy::at(root.path())
            .read("/a", Extent::Everything)
            .unwrap()
    }

    #[test]
    fn both_versions_read_the_same() {
        let v2 = read(&[
            ("cgroup.controllers", ""),
            (
                "a/cpu.stat",
                "usage_usec 30000\nuser_usec 20000\nsystem_usec 10000\nnr_periods 4\nthrottled_usec 5\n",
            ),
            ("a/cpu.max", "max 100000\n"),
            ("a/memory.current", "900\n"),
            ("a/memory.max", "4096\n"),
            ("a/memory.swap.max", "max\n"),
            (
                "a/memory.stat",
                "anon_thp 1\nanon 500\nfile_mapped 7\nfile 400\ninactive_file 300\n",
            ),
            (
                "a/memory.pressure",
                "some avg10=1.50 avg60=0.00 avg300=0.00 total=42\nfull avg10=0.00 total=2\n",
            ),
            (
                "a/io.stat",
                "8:0 rbytes=10 wbytes=20 rios=1 wios=2 dbytes=0 dios=0\n",
            ),
        ]);
        let v1 = read(&[
            ("cpuacct/a/cpuacct.usage", "30000000\n"),
            ("cpuacct/a/cpuacct.stat", "user 2\nsystem 1\n"),
            ("cpu/a/cpu.stat", "nr_periods 4\nthrottled_time 5000\n"),
            ("cpu/a/cpu.cfs_quota_us", "-1\n"),
            ("cpu/a/cpu.cfs_period_us", "100000\n"),
            ("memory/a/memory.usage_in_bytes", "900\n"),
            ("memory/a/memory.limit_in_bytes", "4096\n"),
            (
                "memory/a/memory.memsw.limit_in_bytes",
                "9223372036854771712\n",
            ),
            (
                "memory/a/memory.stat",
                "total_rss 500\ntotal_mapped_file 7\ntotal_cache 400\ntotal_inactive_file 300\n",
            ),
            (
                "blkio/a/blkio.throttle.io_serviced_recursive",
                "8:0 Read 1\n8:0 Write 2\nTotal 3\n",
            ),
            (
                "blkio/a/blkio.throttle.io_service_bytes_recursive",
                "8:0 Read 10\n8:0 Write 20\nTotal 30\n",
            ),
        ]);
        assert_eq!(
            (v1.cpu, v1.memory, &v1.disks),
            (v2.cpu, v2.memory, &v2.disks)
        );
        assert_eq!(
            (
                v2.memory.working_set(),
                v2.memory.limit,
                v2.cpu.total.as_millis()
            ),
            (600, Some(4096), 30)
        );
        assert_eq!(
            (v2.memory_pressure.some.avg10, v2.memory_pressure.full.total),
            (1.5, 2)
        );
        assert_eq!(v2.disks["8:0"].written_bytes, 20);
    }
}
