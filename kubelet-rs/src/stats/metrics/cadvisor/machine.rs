//! cAdvisor's series about the machine, and about itself.

use std::collections::BTreeSet;
use std::fs;

use k8s_openapi::api::core::v1::NodeSystemInfo;

use crate::stats::kernel_file::KernelFile;
use crate::stats::metrics::MetricFamilies;
use crate::stats::sample::MachineInfo;

/// Blocks.
pub(super) fn add(families: &mut MetricFamilies, machine: &MachineInfo, system: &NodeSystemInfo) {
    let labels = [
        ("boot_id", system.boot_id.as_str()),
        ("machine_id", &system.machine_id),
        ("system_uuid", &system.system_uuid),
    ];
    for (name, help, value) in [
        ("machine_cpu_cores", "Logical cores.", machine.cores as u64),
        (
            "machine_cpu_physical_cores",
            "Physical cores.",
            count_distinct("thread_siblings_list"),
        ),
        (
            "machine_cpu_sockets",
            "Sockets.",
            count_distinct("physical_package_id"),
        ),
        (
            "machine_cpu_books",
            "Books, on s390x.",
            count_distinct("book_id"),
        ),
        (
            "machine_cpu_drawers",
            "Drawers, on s390x.",
            count_distinct("drawer_id"),
        ),
        (
            "machine_memory_bytes",
            "Memory installed.",
            machine.memory_bytes,
        ),
        ("machine_swap_bytes", "Swap installed.", machine.swap_bytes),
        // Upstream's kubelet is built without the library that reads non-volatile memory, and serves 0 too.
        ("machine_nvm_avg_power_budget_watts", "Not measured.", 0),
    ] {
        families.add((name, help), &labels, value as f64, None);
    }
    for mode in ["app_direct_mode", "memory_mode"] {
        let labels = [labels[0], labels[1], ("mode", mode), labels[2]];
        families.add(
            ("machine_nvm_capacity", "Not measured."),
            &labels,
            0.0,
            None,
        );
    }
    let versions = [
        ("cadvisorRevision", ""),
        ("cadvisorVersion", ""),
        ("dockerVersion", ""),
        ("kernelVersion", &system.kernel_version),
        ("osVersion", &system.os_image),
    ];
    families.add(("cadvisor_version_info", "Versions."), &versions, 1.0, None);
    let has_failed = f64::from(machine.memory_bytes == 0);
    let descriptor = ("machine_scrape_error", "1 if the machine cannot be read.");
    families.add(descriptor, &[], has_failed, None);
}

/// How many different values the CPUs have in this file of their topology.
fn count_distinct(file: &str) -> u64 {
    let cpus = fs::read_dir("/sys/devices/system/cpu")
        .into_iter()
        .flatten()
        .flatten();
    let values = cpus.map(|cpu| KernelFile::read(cpu.path().join("topology").join(file)));
    let distinct: BTreeSet<_> = values.map(|value| value.text().to_owned()).collect();
    distinct.iter().filter(|value| !value.is_empty()).count() as u64
}
