//! Runs each scenario in the directory `scenarios` in every mode, and compares the kernel's rules with its dump.
//!
//! Only the API server and the kernel are fakes. `UPDATE_DUMPS=1` rewrites the dumps.

mod api;
mod dump;
mod file;
mod proxy;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use api::FakeApiServer;
use file::Scenario;
use proxy::Proxy;

use crate::config::ProxyMode;
use crate::dataplane::fake::{FakeKernel, Listing};

const SCENARIO_DIRECTORY: &str = "scenarios";

/// The state after one step in one mode.
struct StepResult {
    listing: Listing,
    was_full_sync: bool,
    events: BTreeSet<String>,
}

#[test]
fn each_scenario_matches_its_dump() {
    let mut failed = Vec::new();
    for path in scenarios(Path::new(SCENARIO_DIRECTORY)).unwrap() {
        // The thread's name puts the scenario into the message of any panic.
        let name = path.display().to_string();
        let thread = thread::Builder::new().name(name.clone());
        if thread.spawn(move || check(&path)).unwrap().join().is_err() {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "these scenarios failed: {failed:?}");
}

fn scenarios(directory: &Path) -> anyhow::Result<BTreeSet<PathBuf>> {
    let mut scenarios = BTreeSet::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let scenario = path.with_extension("yaml");
        if !scenario.exists() || (path != scenario && path != path.with_extension("dump")) {
            anyhow::bail!("{} belongs to no scenario", path.display());
        }
        scenarios.insert(scenario);
    }
    if scenarios.is_empty() {
        anyhow::bail!("{} is empty", directory.display());
    }
    Ok(scenarios)
}

fn check(path: &Path) {
    let scenario = Scenario::parse(&fs::read(path).unwrap()).unwrap();
    let found = dump::render(&scenario, |mode| run(&scenario, mode));
    let path = path.with_extension("dump");
    if env::var("UPDATE_DUMPS").is_ok_and(|value| value == "1") {
        fs::write(&path, &found).unwrap();
    }
    let expected = fs::read_to_string(&path).expect("a dump, which UPDATE_DUMPS=1 writes");
    assert!(
        expected == found,
        "{} has the lines marked <, and the proxy gives those marked >. If that is right, run with UPDATE_DUMPS=1.\n{}",
        path.display(),
        dump::mismatch(&expected, &found)
    );
}

/// Runs one proxy through all steps. After each step, its rules must equal those of a proxy that starts on an empty
/// kernel, and those of one that restarts on the previous step's rules.
fn run(scenario: &Scenario, mode: ProxyMode) -> Vec<StepResult> {
    let bpffs = tempfile::tempdir().unwrap();
    let config = scenario.config(mode, bpffs.path()).unwrap();
    let mut api = FakeApiServer::new();
    let mut kernel = FakeKernel::default();
    let mut restarted_kernel = FakeKernel::default();
    let mut proxy = Proxy::start(&config, &mut kernel, &api);
    let mut results = Vec::new();
    for step in &scenario.steps {
        let context = format!("{}, in {} mode", step.name, mode.name());
        proxy.watch(api.apply(step));
        let was_full_sync = proxy.sync(&context);
        let listing = kernel.list();
        let start_on = |kernel: &mut FakeKernel| {
            Proxy::start(&config, kernel, &api).sync(&context);
            kernel.list()
        };
        let fresh = start_on(&mut FakeKernel::default());
        let mut restarted = start_on(&mut restarted_kernel);
        // Only the takeover removes the rules of a family that has no frontends, and it does not run here.
        restarted.retain(|title, _| fresh.keys().any(|other| is_same_family(title, other)));
        for (start, expected) in [("a first start", fresh), ("a restart", restarted)] {
            // A family's base rules are created with its first frontend and stay after its last, so ignore any extra
            // ones.
            let mut found = listing.clone();
            found.retain(|title, section| !section.is_base || expected.contains_key(title));
            assert!(
                found == expected,
                "{context}: the updates depart from {start}:\n{}",
                dump::changes(&expected, &found)
            );
        }
        results.push(StepResult {
            listing,
            was_full_sync,
            events: proxy.events(),
        });
    }
    results
}

/// The title of a chain or a set starts with its family.
fn is_same_family(title: &str, other: &str) -> bool {
    title.split(' ').next() == other.split(' ').next()
}

#[test]
fn a_file_that_belongs_to_no_scenario_is_refused() {
    for stray in ["gone.dump", "kept.yml"] {
        let directory = tempfile::tempdir().unwrap();
        for name in ["kept.yaml", "kept.dump", stray] {
            fs::write(directory.path().join(name), "").unwrap();
        }
        let error = scenarios(directory.path()).unwrap_err();
        assert!(error.to_string().contains(stray), "{error}");
    }
}
