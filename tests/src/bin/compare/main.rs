//! Gives the same generated work to our kubelet and to upstream's, in a lab that is up, and reports where they differ.
//!
//! `SEED`, `PODS`, `HISTORIES` and `SHRINK` are described in `docs/testing.md`.

mod batch;
mod case;
mod endpoint;
mod facts;
mod features;
mod observe;
mod on_purpose;
mod runtime;
mod shrink;
mod side;

use std::collections::{BTreeMap, HashSet};
use std::process::ExitCode;
use std::time::Instant;

use blackbox::{Daemon, Test, Value, knob};

use crate::batch::{Finding, Pair};
use crate::case::Generator;
use crate::endpoint::Endpoint;
use crate::on_purpose::{ABSENT, OnPurpose};
use crate::side::Side;

/// Two nodes with this many pods each keep two cores busy.
const BATCH: u64 = 50;

fn main() -> ExitCode {
    let seed = knob("SEED", fastrand::u64(..1_000_000));
    println!("SEED={seed}");
    let endpoint = Endpoint::start();
    let nodes = [Daemon::Ours, Daemon::Upstream].map(side::boot);
    let tests = [Test::new(), Test::new()];
    let mut pair = Pair {
        ours: Side::new(&nodes[0], &tests[0], &endpoint),
        upstream: Side::new(&nodes[1], &tests[1], &endpoint),
        on_purpose: OnPurpose::new(),
        cases_so_far: 1,
    };

    let mut seeds = fastrand::Rng::with_seed(seed);
    let mut kinds = HashSet::new();
    let mut examples = Vec::new();
    let mut differing = 0;
    let mut cut_short = BTreeMap::<String, usize>::new();
    for (what, total) in [
        ("pods", knob("PODS", 100)),
        ("histories", knob("HISTORIES", 50)),
    ] {
        for done in (0..total).step_by(BATCH as usize) {
            let began = Instant::now();
            let count = BATCH.min(total - done) as usize;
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
                outcome.findings.len(),
                outcome.cut_short.len(),
                outcome.facts
            );
            for cause in outcome.cut_short {
                *cut_short.entry(cause).or_default() += 1;
            }
            differing += outcome.findings.len();
            for mut finding in outcome.findings {
                finding
                    .differences
                    .retain(|difference| kinds.insert(difference.kind()));
                if !finding.differences.is_empty() {
                    report(&finding);
                    examples.push(finding);
                }
            }
        }
    }

    for finding in examples.into_iter().take(knob("SHRINK", 3) as usize) {
        println!(
            "\nShrinking the case that differs in {}",
            finding.differences[0].path
        );
        report(&shrink::shrink(&mut pair, finding));
    }
    for (cause, count) in cut_short {
        println!("{count} cut short: {cause}");
    }
    println!("{differing} cases differ in ways that are not listed. SEED={seed}");
    if differing == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn report(finding: &Finding) {
    println!("\n--- pod: {}", finding.case.manifest());
    println!(
        "    steps: {:?}",
        &finding.case.steps[..=finding.step.min(finding.case.steps.len() - 1)]
    );
    println!("    evidence: {:?}", finding.evidence);
    for difference in &finding.differences {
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
