//! Checks the kernel, the cgroups and the runtime.

use std::path::Path;
use std::time::Duration;

use component::Causes;
use component::report::Finding;
use component::report::Outcome::{Blocks, Note, Ok as Fine};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use crate::config::Config;
use crate::machine::{CGROUP_MOUNT, Machine, host};
use crate::runtime::Runtime;
use crate::{devices, node};

pub(super) fn kernel_and_files(config: &Config) -> Vec<Finding> {
    let mut findings =
        vec![
            match openat2(CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::empty()) {
                Ok(_) => Fine.of(
                    "kernel",
                    rustix::system::uname().release().to_string_lossy(),
                ),
                Err(error) => Blocks.of(
                    "kernel",
                    format!("openat2 is needed, which came with Linux 5.6: {error}"),
                ),
            },
        ];
    match Machine::read(config) {
        Ok(machine) => {
            findings.push(controllers(machine.cgroup_v2));
            findings.extend(
                host::objections(config, &machine)
                    .into_iter()
                    .map(|why| Blocks.of("machine", why)),
            );
        }
        Err(error) => findings.push(Blocks.of(
            "machine",
            format!(
                "cannot read {} or /proc: {error}",
                config.root_dir.display()
            ),
        )),
    }
    findings.extend(
        devices::load()
            .err()
            .map(|error| Blocks.of("devices", Causes(error.as_ref()))),
    );
    findings
}

fn controllers(is_v2: bool) -> Finding {
    let root = Path::new(CGROUP_MOUNT);
    let listed = std::fs::read_to_string(root.join("cgroup.controllers")).unwrap_or_default();
    let has = |name: &&str| {
        if is_v2 {
            listed.split_whitespace().any(|one| one == *name)
        } else {
            root.join(name).exists()
        }
    };
    match ["cpu", "memory", "pids"].iter().find(|name| !has(name)) {
        Some(name) => Blocks.of("cgroups", format!("the {name} controller is missing")),
        None => Fine.of("cgroups", if is_v2 { "version 2" } else { "version 1" }),
    }
}

pub(super) async fn runtime(config: &Config, runtime: &Runtime) -> Vec<Finding> {
    let facts = match node::ask_runtime(runtime).await {
        Ok(facts) => facts,
        Err(error) => {
            return vec![Blocks.of(
                "runtime",
                format!("{}: {error}", config.container_runtime_endpoint),
            )];
        }
    };
    let mut findings = vec![Fine.of("runtime", format!("{} {}", facts.name, facts.version))];
    findings.extend(
        [facts.problem, facts.network_problem]
            .into_iter()
            .flatten()
            .map(|why| Blocks.of("runtime", why)),
    );
    // A runtime that has the stream says nothing until its first event.
    let events = tokio::time::timeout(Duration::from_millis(300), runtime.container_events());
    if events.await.is_ok_and(|stream| stream.is_err()) {
        findings.push(Note.of(
            "runtime",
            "it has no event stream, so its containers will be listed every second",
        ));
    }
    findings
}
