//! Gives the same generated work to our daemons and to upstream's, in a lab that is up, and reports where they differ.
//!
//! `SEED`, `PODS`, `HISTORIES`, `SHRINK`, `MANAGERS` and `SERVICES` are described in `docs/testing.md`.

mod batch;
mod case;
mod endpoint;
mod facts;
mod features;
mod observe;
mod on_purpose;
mod runtime;
mod services;
mod shrink;
mod side;
#[allow(dead_code, unused_imports, reason = "the proxy's tests use the rest")]
#[path = "../../../tests/proxy/support/mod.rs"]
mod support;

use std::collections::{BTreeMap, HashSet};
use std::process::ExitCode;
use std::time::Instant;

use blackbox::{Daemon, Test, Value, env_number};

use crate::batch::{Mismatch, NodePair};
use crate::case::Generator;
use crate::endpoint::ProbeServer;
use crate::on_purpose::{ABSENT, KnownDifferences};
use crate::side::Side;

/// Two nodes with this many pods each keep two cores busy.
const BATCH_SIZE: u64 = 50;

fn main() -> ExitCode {
    let seed = env_number("SEED", fastrand::u64(..1_000_000));
    println!("SEED={seed}");
    let pods = env_number("PODS", 100);
    let histories = env_number("HISTORIES", 50);
    let services = env_number("SERVICES", 50);
    let mut differing = 0;
    if pods + histories > 0 {
        differing += compare_kubelets(seed, pods, histories);
    }
    if services > 0 {
        let probes = services::compare(seed, services);
        println!("{probes} answers of Services differ in ways that are not listed. SEED={seed}");
        differing += probes;
    }
    if differing == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Returns the number of cases that differ in ways that are not listed.
fn compare_kubelets(seed: u64, pods: u64, histories: u64) -> usize {
    let probe_server = ProbeServer::start();
    let nodes = [Daemon::Ours, Daemon::Upstream].map(side::boot);
    let tests = [Test::new(), Test::new()];
    let mut pair = NodePair {
        ours: Side::new(&nodes[0], &tests[0], &probe_server),
        upstream: Side::new(&nodes[1], &tests[1], &probe_server),
        known_differences: KnownDifferences::new(),
        cases_so_far: 1,
    };

    let mut seeds = fastrand::Rng::with_seed(seed);
    let mut kinds = HashSet::new();
    let mut examples = Vec::new();
    let mut differing = 0;
    let mut cut_short = BTreeMap::<String, usize>::new();
    for (what, total) in [("pods", pods), ("histories", histories)] {
        for done in (0..total).step_by(BATCH_SIZE as usize) {
            let began = Instant::now();
            let count = BATCH_SIZE.min(total - done) as usize;
            let is_valid = |pod: &Value| pair.upstream.accepts(pod);
            let mut generator = Generator::new(seeds.u64(..), &is_valid);
            let cases = if what == "pods" {
                generator.pods(count)
            } else {
                generator.histories(count)
            };
            let outcome = pair.run(&cases);
            println!(
                "{count} {what} in {} s: {} differ, {} cut short, {} facts compared",
                began.elapsed().as_secs(),
                outcome.mismatches.len(),
                outcome.cut_short.len(),
                outcome.facts
            );
            for cause in outcome.cut_short {
                *cut_short.entry(cause).or_default() += 1;
            }
            differing += outcome.mismatches.len();
            for mut mismatch in outcome.mismatches {
                mismatch
                    .differences
                    .retain(|difference| kinds.insert(difference.kind()));
                if !mismatch.differences.is_empty() {
                    report(&mismatch);
                    examples.push(mismatch);
                }
            }
        }
    }

    for mismatch in examples.into_iter().take(env_number("SHRINK", 3) as usize) {
        println!(
            "\nShrinking the case that differs in {}",
            mismatch.differences[0].path
        );
        report(&shrink::shrink(&mut pair, mismatch));
    }
    for (cause, count) in cut_short {
        println!("{count} cut short: {cause}");
    }
    println!("{differing} cases differ in ways that are not listed. SEED={seed}");
    differing
}

fn report(mismatch: &Mismatch) {
    println!("\n--- pod: {}", mismatch.case.manifest());
    println!(
        "    steps: {:?}",
        &mismatch.case.steps[..=mismatch.step.min(mismatch.case.steps.len() - 1)]
    );
    println!("    evidence: {:?}", mismatch.evidence);
    for difference in &mismatch.differences {
        println!("  {}", difference.path);
        println!(
            "      ours: {:?}",
            difference.ours.as_deref().unwrap_or(ABSENT)
        );
        println!(
            "  upstream: {:?}",
            difference.upstream.as_deref().unwrap_or(ABSENT)
        );
    }
}
