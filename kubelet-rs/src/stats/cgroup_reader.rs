//! Reads a cgroup's usage and limits from its files, on cgroup v1 and v2. A missing file reads as zero.
//! Everything here blocks.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use walkdir::WalkDir;

use super::cgroup_stats::{CgroupStats, CpuUsage, DiskIo, MemoryUsage};
use super::kernel_file::{KernelFile, nested_value};
use super::processes::Processes;
use super::summary::{PsiData, PsiStats};

/// Values from here up mean "no limit", which cgroup v1 shows as the largest multiple of the page size.
const UNLIMITED: u64 = 1 << 62;
/// `cpuacct.stat` counts in `USER_HZ`, which is 100.
const MILLISECONDS_PER_TICK: u64 = 10;

#[derive(Clone, Debug)]
pub(super) struct CgroupReader {
    root: PathBuf,
    pub(super) is_v2: bool,
}

/// Which files to read. Each costs system calls, and only `/metrics/cadvisor` needs them all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MetricSet {
    /// CPU time, memory and swap with their limits, and PSI.
    Usage,
    All,
}

impl CgroupReader {
    pub(super) fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            is_v2: root.join("cgroup.controllers").exists(),
        }
    }

    /// None if the cgroup does not exist.
    pub(super) fn read(&self, path: &str, metrics: MetricSet) -> Option<CgroupStats> {
        let files = CgroupFiles { reader: self, path };
        let mut stats = if self.is_v2 {
            files.usage_v2()
        } else {
            files.usage_v1()
        };
        if metrics == MetricSet::All {
            stats.memory.oom_kills = self.oom_kills(path);
            stats.threads = files.number("pids", "pids.current").unwrap_or(0);
            stats.max_threads = files.number("pids", "pids.max");
            stats.processes = Processes::read(&files.own_pids());
            stats.created_at = files.created_at().unwrap_or_default();
            if self.is_v2 {
                files.add_details_v2(&mut stats)
            } else {
                files.add_details_v1(&mut stats)
            }
        }
        // Checked last, so that a cgroup that was removed during the read is not reported as all zeros.
        self.directory("memory", path)
            .exists()
            .then(|| CgroupStats {
                path: path.to_owned(),
                time: Timestamp::now(),
                ..stats
            })
    }

    /// The paths of a cgroup's direct children.
    pub(super) fn children(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.directory("memory", path))
            .into_iter()
            .flatten()
            .flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        directories
            .map(|entry| {
                format!(
                    "{}/{}",
                    path.trim_end_matches('/'),
                    entry.file_name().display()
                )
            })
            .collect()
    }

    /// The processes in a cgroup and its descendants, because crun puts a container's processes in a child cgroup.
    pub(super) fn pids(&self, path: &str) -> Vec<u32> {
        let directories = WalkDir::new(self.directory("memory", path))
            .into_iter()
            .flatten();
        let mut pids = Vec::new();
        for directory in directories.filter(|entry| entry.file_type().is_dir()) {
            let procs = KernelFile::read(directory.path().join("cgroup.procs"));
            pids.extend(procs.lines().flat_map(str::parse::<u32>));
        }
        pids
    }

    /// How many processes the kernel has killed in a cgroup for want of memory.
    pub(super) fn oom_kills(&self, path: &str) -> u64 {
        let files = CgroupFiles { reader: self, path };
        let count = |file| files.text("memory", file).get("oom_kill");
        if self.is_v2 {
            count("memory.events")
        } else {
            // Cgroup v1 counts a kill only where the process was, and crun keeps those in a child.
            count("memory.oom_control") + count("container/memory.oom_control")
        }
    }

    /// The cgroup of this process.
    pub(super) fn own_path(&self) -> Option<String> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        crate::machine::cgroup_in(&memberships, self.is_v2).map(str::to_owned)
    }

    fn directory(&self, controller: &str, path: &str) -> PathBuf {
        self.root
            .join(if self.is_v2 { "" } else { controller })
            .join(path.trim_start_matches('/'))
    }
}

struct CgroupFiles<'a> {
    reader: &'a CgroupReader,
    path: &'a str,
}

impl CgroupFiles<'_> {
    /// With those that crun keeps in a child, and without those of other descendants.
    fn own_pids(&self) -> Vec<u32> {
        let lists =
            ["cgroup.procs", "container/cgroup.procs"].map(|file| self.text("memory", file));
        let lines = lists.iter().flat_map(KernelFile::lines);
        lines.flat_map(str::parse).collect()
    }

    fn created_at(&self) -> Option<Timestamp> {
        let file = self
            .reader
            .directory("memory", self.path)
            .join("cgroup.procs");
        fs::metadata(file).ok()?.modified().ok()?.try_into().ok()
    }

    fn usage_v2(&self) -> CgroupStats {
        let cpu = self.text("", "cpu.stat");
        let stat = self.text("", "memory.stat");
        let number = |file| self.number("", file);
        CgroupStats {
            cpu: CpuUsage {
                total: Duration::from_micros(cpu.get("usage_usec")),
                user: Duration::from_micros(cpu.get("user_usec")),
                system: Duration::from_micros(cpu.get("system_usec")),
                periods: cpu.get("nr_periods"),
                throttled_periods: cpu.get("nr_throttled"),
                throttled: Duration::from_micros(cpu.get("throttled_usec")),
                bursts: cpu.get("nr_bursts"),
                burst: Duration::from_micros(cpu.get("burst_usec")),
                ..CpuUsage::default()
            },
            memory: MemoryUsage {
                // The root cgroup has no `memory.current`.
                usage: number("memory.current")
                    .unwrap_or(stat.get("anon").saturating_add(stat.get("file"))),
                inactive_file: stat.get("inactive_file"),
                active_file: stat.get("active_file"),
                kernel: stat.get("kernel"),
                rss: stat.get("anon"),
                cache: stat.get("file"),
                mapped_file: stat.get("file_mapped"),
                page_faults: stat.get("pgfault"),
                major_page_faults: stat.get("pgmajfault"),
                dirty: stat.get("file_dirty"),
                writeback: stat.get("file_writeback"),
                pages_scanned: stat.get("pgscan"),
                pages_reclaimed: stat.get("pgsteal"),
                file_refaults: stat.get("workingset_refault_file"),
                anonymous_refaults: stat.get("workingset_refault_anon"),
                limit: number("memory.max"),
                swap: number("memory.swap.current").unwrap_or(0),
                swap_limit: number("memory.swap.max"),
                ..MemoryUsage::default()
            },
            cpu_psi: self.psi("cpu.pressure"),
            memory_psi: self.psi("memory.pressure"),
            io_psi: self.psi("io.pressure"),
            ..CgroupStats::default()
        }
    }

    fn add_details_v2(&self, stats: &mut CgroupStats) {
        let cpu_max = self.text("", "cpu.max");
        let mut quota_and_period = cpu_max
            .text()
            .split_whitespace()
            .map(|word| word.parse().ok());
        stats.cpu.quota_microseconds = quota_and_period.next().flatten();
        stats.cpu.period_microseconds = quota_and_period.next().flatten().unwrap_or(0);
        stats.memory.peak = self.number("", "memory.peak").unwrap_or(0);
        let events = self.text("", "memory.events");
        stats.memory.limit_hits = events.get("max");
        stats.memory.throttlings = events.get("high");
        stats.memory.reservation = self.number("", "memory.min").filter(|bytes| *bytes > 0);
        stats.cpu.shares = self.number("", "cpu.weight").map_or(0, shares_of_weight);
        let parse_device = |line: &str| {
            let (device, _) = line.split_once(' ')?;
            let io = DiskIo {
                reads: nested_value(line, "rios"),
                writes: nested_value(line, "wios"),
                read_bytes: nested_value(line, "rbytes"),
                written_bytes: nested_value(line, "wbytes"),
            };
            Some((device.to_owned(), io))
        };
        stats.disk_io = self
            .text("", "io.stat")
            .lines()
            .filter_map(parse_device)
            .collect();
    }

    fn usage_v1(&self) -> CgroupStats {
        let stat = self.text("memory", "memory.stat");
        let bytes = |file| self.number("memory", file);
        // systemd leaves `cpuacct` alone if it is mounted apart from `cpu`, but its own hierarchy counts CPU time too.
        let unified = || {
            let microseconds = self.text("unified", "cpu.stat").get("usage_usec");
            (microseconds > 0).then(|| microseconds.saturating_mul(1000))
        };
        let nanoseconds = self.number("cpuacct", "cpuacct.usage").or_else(unified);
        CgroupStats {
            lacks_cpu_accounting: nanoseconds.is_none(),
            cpu: CpuUsage {
                total: Duration::from_nanos(nanoseconds.unwrap_or(0)),
                ..CpuUsage::default()
            },
            memory: MemoryUsage {
                usage: bytes("memory.usage_in_bytes").unwrap_or(0),
                inactive_file: stat.get("total_inactive_file"),
                active_file: stat.get("total_active_file"),
                rss: stat.get("total_rss"),
                cache: stat.get("total_cache"),
                mapped_file: stat.get("total_mapped_file"),
                page_faults: stat.get("total_pgfault"),
                major_page_faults: stat.get("total_pgmajfault"),
                dirty: stat.get("total_dirty"),
                writeback: stat.get("total_writeback"),
                file_refaults: stat.get("total_workingset_refault_file"),
                anonymous_refaults: stat.get("total_workingset_refault_anon"),
                limit: bytes("memory.limit_in_bytes"),
                swap: stat.get("total_swap"),
                // systemd cannot set this on cgroup v1, so with crun only its child cgroup has it.
                swap_limit: bytes("memory.memsw.limit_in_bytes")
                    .or_else(|| bytes("container/memory.memsw.limit_in_bytes")),
                ..MemoryUsage::default()
            },
            ..CgroupStats::default()
        }
    }

    fn add_details_v1(&self, stats: &mut CgroupStats) {
        let CgroupStats {
            cpu,
            memory,
            disk_io,
            ..
        } = stats;
        let throttling = self.text("cpu", "cpu.stat");
        let ticks = self.text("cpuacct", "cpuacct.stat");
        let time_in =
            |mode| Duration::from_millis(ticks.get(mode).saturating_mul(MILLISECONDS_PER_TICK));
        *cpu = CpuUsage {
            total: cpu.total,
            user: time_in("user"),
            system: time_in("system"),
            periods: throttling.get("nr_periods"),
            throttled_periods: throttling.get("nr_throttled"),
            throttled: Duration::from_nanos(throttling.get("throttled_time")),
            bursts: throttling.get("nr_bursts"),
            burst: Duration::from_nanos(throttling.get("burst_time")),
            shares: self.number("cpu", "cpu.shares").unwrap_or(0),
            quota_microseconds: self.number("cpu", "cpu.cfs_quota_us"),
            period_microseconds: self.number("cpu", "cpu.cfs_period_us").unwrap_or(0),
        };
        let number = |file| self.number("memory", file);
        memory.peak = number("memory.max_usage_in_bytes").unwrap_or(0);
        memory.kernel = number("memory.kmem.usage_in_bytes").unwrap_or(0);
        memory.limit_hits = number("memory.failcnt").unwrap_or(0);
        memory.reservation = number("memory.soft_limit_in_bytes");
        *disk_io = self.disk_io_v1();
    }

    fn disk_io_v1(&self) -> BTreeMap<String, DiskIo> {
        let operations = self.text("blkio", "blkio.throttle.io_serviced_recursive");
        let bytes = self.text("blkio", "blkio.throttle.io_service_bytes_recursive");
        let device_io = |device: &str| {
            let read_key = format!("{device} Read");
            let write_key = format!("{device} Write");
            let io = DiskIo {
                reads: operations.get(&read_key),
                writes: operations.get(&write_key),
                read_bytes: bytes.get(&read_key),
                written_bytes: bytes.get(&write_key),
            };
            (device.to_owned(), io)
        };
        operations
            .lines()
            .filter_map(|line| Some(line.split_once(" Read ")?.0))
            .map(device_io)
            .collect()
    }

    fn psi(&self, file: &str) -> PsiStats {
        let file = self.text("", file);
        let parse = |kind| {
            let line = file.line_after(kind).unwrap_or_default();
            PsiData {
                total: nested_value(line, "total"),
                avg10: nested_value(line, "avg10"),
                avg60: nested_value(line, "avg60"),
                avg300: nested_value(line, "avg300"),
            }
        };
        PsiStats {
            full: parse("full"),
            some: parse("some"),
        }
    }

    /// `controller` is ignored on cgroup v2.
    fn text(&self, controller: &str, file: &str) -> KernelFile {
        KernelFile::read(self.reader.directory(controller, self.path).join(file))
    }

    /// None for "no limit", which is `max`, `-1` or a huge number.
    fn number(&self, controller: &str, file: &str) -> Option<u64> {
        self.text(controller, file)
            .number()
            .filter(|number| *number < UNLIMITED)
    }
}

/// As cAdvisor maps the range of `cpu.weight`, 1 to 10,000, onto that of `cpu.shares`, 2 to 262,144.
fn shares_of_weight(weight: u64) -> u64 {
    2 + weight.saturating_sub(1).saturating_mul(262_142) / 9999
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &str)]) -> CgroupStats {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert!(
            CgroupReader::new(root.path())
                .read("/gone", MetricSet::Usage)
                .is_none()
        );
        CgroupReader::new(root.path())
            .read("/a", MetricSet::All)
            .unwrap()
    }

    #[test]
    fn a_cgroup_without_cpu_accounting_has_no_cpu_time() {
        assert!(read(&[("memory/a/memory.usage_in_bytes", "9")]).lacks_cpu_accounting);
    }

    #[test]
    fn a_hybrid_machine_has_cpu_time_without_cpuacct() {
        let stats = read(&[
            ("memory/a/memory.usage_in_bytes", "9"),
            ("unified/a/cpu.stat", "usage_usec 7\n"),
        ]);
        assert_eq!(
            (stats.lacks_cpu_accounting, stats.cpu.total.as_micros()),
            (false, 7)
        );
    }

    #[test]
    fn reclaim_and_throttling_are_counted() {
        let stat = "file_dirty 1\nfile_writeback 2\npgscan_direct 9\npgscan 3\npgsteal 4\nworkingset_refault_file 5\nworkingset_refault_anon 6\n";
        let stats = read(&[
            ("cgroup.controllers", ""),
            ("a/memory.stat", stat),
            ("a/memory.events", "low 9\nhigh 7\nmax 8\n"),
        ]);
        let expected = MemoryUsage {
            dirty: 1,
            writeback: 2,
            pages_scanned: 3,
            pages_reclaimed: 4,
            file_refaults: 5,
            anonymous_refaults: 6,
            throttlings: 7,
            limit_hits: 8,
            ..MemoryUsage::default()
        };
        assert_eq!(stats.memory, expected);
    }

    #[test]
    fn cgroup_v1_and_v2_give_the_same_stats() {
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
        assert_eq!(v1.cpu, v2.cpu);
        assert_eq!(v1.memory, v2.memory);
        assert_eq!(v1.disk_io, v2.disk_io);
        assert_eq!(v2.memory.working_set(), 600);
        assert_eq!(v2.memory.limit, Some(4096));
        assert_eq!(v2.cpu.total.as_millis(), 30);
        assert_eq!(v2.memory_psi.some.avg10, 1.5);
        assert_eq!(v2.memory_psi.full.total, 2);
        assert_eq!(v2.disk_io["8:0"].written_bytes, 20);
    }
}
