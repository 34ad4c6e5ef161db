//! What a daemon costs its node and the API server.

use blackbox::{Node, api, metric_sum};

pub(crate) const MEBIBYTE: f64 = (1 << 20) as f64;

/// The process's anonymous memory, in RAM or in swap. Pages of files are left out, since the kernel can drop them.
/// `Private_Dirty` would count those of a program that was just installed, until they are written back.
pub(crate) fn private_mebibytes(node: &Node, unit: &str) -> f64 {
    let script = format!(
        "awk '/^(Anonymous|Swap):/ {{sum += $2}} END {{print sum}}' /proc/$(systemctl show -P MainPID {unit})/smaps_rollup"
    );
    number(node, &script) / 1024.0
}

pub(crate) fn resident_mebibytes(node: &Node, unit: &str) -> f64 {
    node.proc_status_field(unit, "VmRSS") / 1024.0
}

/// What the kernel charges to the unit's cgroup, which includes the rules and maps that it made.
pub(crate) fn kernel_mebibytes(node: &Node, unit: &str) -> f64 {
    let script = format!(
        "group=$(systemctl show -P ControlGroup {unit}); cd /sys/fs/cgroup
        cat memory$group/memory.kmem.usage_in_bytes 2>/dev/null || sed -n 's/^kernel //p' .$group/memory.stat"
    );
    number(node, &script) / MEBIBYTE
}

/// The CPU time of the unit's cgroup, which counts microseconds. A process's clock ticks are too coarse for an idle
/// minute.
pub(crate) fn unit_cpu_seconds(node: &Node, unit: &str) -> f64 {
    let script = format!(
        "group=$(systemctl show -P ControlGroup {unit}); cd /sys/fs/cgroup/unified 2>/dev/null || cd /sys/fs/cgroup
        sed -n 's/^usage_usec //p' .$group/cpu.stat"
    );
    number(node, &script) / 1e6
}

/// Bytes sent and received on `eth0`. Probes and the benchmark's connections stay on the node, so this is the traffic
/// with the API server.
pub(crate) fn network_bytes(node: &Node) -> f64 {
    number(node, "awk '/eth0:/ {print $2 + $10}' /proc/net/dev")
}

pub(crate) fn api_connections(node: &Node, unit: &str) -> f64 {
    number(
        node,
        &format!(
            "ss -Htnp state established dport 6443 | grep -c pid=$(systemctl show -P MainPID {unit}),"
        ),
    )
}

pub(crate) fn api_server_cpu_seconds() -> f64 {
    metric_sum(&api_text("/metrics"), "process_cpu_seconds_total")
}

pub(crate) fn api_text(path: &str) -> String {
    let request = http::Request::get(path)
        .body(Vec::new())
        .expect("a request");
    api::block_on(api::client().request_text(request)).expect("an answer")
}

fn number(node: &Node, script: &str) -> f64 {
    node.sh(script).parse().expect("a number")
}
