//! Runs each scenario of the folder `scenarios` in every mode, and compares what the kernel then holds with its dump.
//!
//! Only the API server and the kernel are fakes. `UPDATE_DUMPS=1` rewrites the dumps.

mod api;
mod dump;
mod file;
mod proxy;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use api::Api;
use file::Scenario;
use proxy::Proxy;

use crate::config::Mode;
use crate::dataplane::fake::{FakeKernel, Listing};

const FOLDER: &str = "scenarios";

/// How a step ends in one mode.
struct Outcome {
    listing: Listing,
    wrote_everything: bool,
    events: BTreeSet<String>,
}

#[test]
fn each_scenario_gives_its_dump() {
    let mut failed = Vec::new();
    for path in scenarios(Path::new(FOLDER)).unwrap() {
        // The thread's name puts the scenario into the message of any panic.
        let name = path.display().to_string();
        let thread = thread::Builder::new().name(name.clone());
        if thread.spawn(move || check(&path)).unwrap().join().is_err() {
            failed.push(name);
        }
    }
    assert!(failed.is_empty(), "these scenarios failed: {failed:?}");
}

fn scenarios(folder: &Path) -> Result<BTreeSet<PathBuf>, String> {
    let mut scenarios = BTreeSet::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let scenario = path.with_extension("yaml");
        if !scenario.exists() || (path != scenario && path != path.with_extension("dump")) {
            return Err(format!("{} belongs to no scenario", path.display()));
        }
        scenarios.insert(scenario);
    }
    if scenarios.is_empty() {
        return Err(format!("{} is empty", folder.display()));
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

/// One proxy follows the steps. After each, it must agree with one that starts on an empty kernel, and with one that
/// starts on the rules of the step before.
fn run(scenario: &Scenario, mode: Mode) -> Vec<Outcome> {
    let bpffs = tempfile::tempdir().unwrap();
    let config = scenario.config(mode, bpffs.path()).unwrap();
    let mut api = Api::new();
    let mut kernel = FakeKernel::default();
    let mut restarted_kernel = FakeKernel::default();
    let mut proxy = Proxy::start(&config, &mut kernel, &api);
    let mut outcomes = Vec::new();
    for step in &scenario.steps {
        let place = format!("{}, in {} mode", step.name, mode.name());
        proxy.watch(api.change(step));
        let wrote_everything = proxy.sync(&place);
        let listing = kernel.list();
        let start_on = |kernel: &mut FakeKernel| {
            Proxy::start(&config, kernel, &api).sync(&place);
            kernel.list()
        };
        let fresh = start_on(&mut FakeKernel::default());
        let mut restarted = start_on(&mut restarted_kernel);
        // The rules of a family with no frontends are left to the takeover, which does not run here.
        restarted.retain(|title, _| fresh.keys().any(|other| is_same_family(title, other)));
        for (start, expected) in [("a first start", fresh), ("a restart", restarted)] {
            // A family keeps its skeleton when its last frontend goes, and has none before its first.
            let mut found = listing.clone();
            found.retain(|title, section| !section.is_skeleton || expected.contains_key(title));
            assert!(
                found == expected,
                "{place}: the updates depart from {start}:\n{}",
                dump::changes(&expected, &found)
            );
        }
        outcomes.push(Outcome {
            listing,
            wrote_everything,
            events: proxy.events(),
        });
    }
    outcomes
}

/// The title of a chain or a set starts with its family.
fn is_same_family(title: &str, other: &str) -> bool {
    title.split(' ').next() == other.split(' ').next()
}

#[test]
fn a_file_of_no_scenario_is_refused() {
    for stray in ["gone.dump", "kept.yml"] {
        let folder = tempfile::tempdir().unwrap();
        for name in ["kept.yaml", "kept.dump", stray] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let error = scenarios(folder.path()).unwrap_err();
        assert!(error.contains(stray), "{error}");
    }
}
