//! Checks the kernel, the cgroups and the runtime.

use std::path::{Path, PathBuf};
use std::time::Duration;

use component::Causes;
use component::report::{Finding, Outcome};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use crate::config::Config;
use crate::daemon::preflight::{self, Obstacle};
use crate::machine::{CGROUP_MOUNT, Machine};
use crate::node;
use crate::resources::cgroups::missing_reserved_cgroups;
use crate::runtime::Runtime;

/// How long to wait for the runtime to reject `GetContainerEvents`.
const EVENT_STREAM_TIMEOUT: Duration = Duration::from_millis(300);

/// Also returns the machine, if it can be read.
pub(super) fn check_host(config: &Config) -> (Vec<Finding>, Option<Machine>) {
    let mut findings = vec![check_kernel()];
    let machine = match Machine::read(config) {
        Ok(machine) => machine,
        Err(error) => {
            let root_dir = config.root_dir.display();
            let detail = format!("cannot read {root_dir} or /proc: {error}");
            findings.push(Outcome::Blocks.finding("machine", detail));
            return (findings, None);
        }
    };
    findings.push(check_cgroup_controllers(machine.cgroup_v2));
    for Obstacle { subject, error } in preflight::obstacles(config, &machine) {
        findings.push(Outcome::Blocks.finding(subject, Causes(error.as_ref())));
    }
    // The daemon takes this lock before all else.
    let lock_directory = config.lock_file.as_deref().and_then(Path::parent);
    if let Some(directory) = lock_directory.filter(|path| path.is_absolute() && !path.is_dir()) {
        let detail = format!("--lock-file: there is no directory {}", directory.display());
        findings.push(Outcome::Blocks.finding("machine", detail));
    }
    (findings, Some(machine))
}

/// This needs the runtime, which may choose the cgroup driver.
pub(super) async fn check_reserved_cgroups(
    config: &Config,
    machine: &Machine,
    runtime: &Runtime,
) -> Vec<Finding> {
    let driver = node::cgroup_driver(runtime, config.cgroup_driver).await;
    let finding = |file: PathBuf| {
        let detail = format!("enforceNodeAllocatable: there is no {}", file.display());
        Outcome::Blocks.finding("cgroups", detail)
    };
    let missing = missing_reserved_cgroups(config, machine, driver);
    missing.into_iter().map(finding).collect()
}

fn check_kernel() -> Finding {
    match openat2(CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::empty()) {
        Ok(_) => Outcome::Ok.finding(
            "kernel",
            rustix::system::uname().release().to_string_lossy(),
        ),
        Err(error) => Outcome::Blocks.finding(
            "kernel",
            format!("openat2 is needed, which came with Linux 5.6: {error}"),
        ),
    }
}

fn check_cgroup_controllers(is_v2: bool) -> Finding {
    let root = Path::new(CGROUP_MOUNT);
    let listed = std::fs::read_to_string(root.join("cgroup.controllers")).unwrap_or_default();
    let is_available = |name: &&str| {
        if is_v2 {
            listed
                .split_whitespace()
                .any(|controller| controller == *name)
        } else {
            root.join(name).exists()
        }
    };
    match ["cpu", "memory", "pids"]
        .iter()
        .find(|name| !is_available(name))
    {
        Some(name) => {
            Outcome::Blocks.finding("cgroups", format!("the {name} controller is missing"))
        }
        None => Outcome::Ok.finding("cgroups", if is_v2 { "version 2" } else { "version 1" }),
    }
}

pub(super) async fn check_runtime(config: &Config, runtime: &Runtime) -> Vec<Finding> {
    let node_state = match node::fetch_runtime_status(runtime).await {
        Ok(node_state) => node_state,
        Err(error) => {
            return vec![Outcome::Blocks.finding(
                "runtime",
                format!("{}: {error}", config.container_runtime_endpoint),
            )];
        }
    };
    let mut findings = vec![Outcome::Ok.finding(
        "runtime",
        format!("{} {}", node_state.name, node_state.version),
    )];
    findings.extend(
        [node_state.runtime_error, node_state.network_error]
            .into_iter()
            .flatten()
            .map(|reason| Outcome::Blocks.finding("runtime", reason)),
    );
    // A runtime that supports the stream does not respond until its first event, so a timeout is the good case.
    let events = tokio::time::timeout(EVENT_STREAM_TIMEOUT, runtime.container_events());
    if events.await.is_ok_and(|stream| stream.is_err()) {
        findings.push(Outcome::Note.finding(
            "runtime",
            "it has no event stream, so its containers will be listed every second",
        ));
    }
    findings
}
