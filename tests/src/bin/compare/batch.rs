//! Takes many cases through their steps together, on both sides, and compares them after each.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use blackbox::{ObjectExt, Value, seconds};
use regex::Regex;

use crate::case::{Case, Step};
use crate::facts::{Difference, differences};
use crate::observe::Snapshot;
use crate::on_purpose::{Classification, KnownDifferences};
use crate::side::Side;

/// A status that has not changed for this long has settled. It is longer than the period of any probe that a step makes
/// fail.
const SETTLE_PERIOD: Duration = seconds(5);
/// How long a difference must last, with nothing changing on either node, before it counts. Upstream syncs each pod
/// again within 15 s.
const DIFFERENCE_CONFIRM_PERIOD: Duration = seconds(20);
/// Longer than the back-off after any step.
const STEP_TIMEOUT: Duration = seconds(150);

/// Matches cases with a grace period of at most a second. How far a `preStop` hook gets in that time depends on the
/// machine's load, so its facts are not compared.
static SHORT_GRACE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"grace_seconds: Some\(0\)|"terminationGracePeriodSeconds":1\b"#)
        .expect("a pattern")
});
static PRE_STOP_HOOK_FACTS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^event Warning FailedPreStopHook|^request\./(fail|$)").expect("a pattern")
});

/// The differences of one case, at the first step that showed any.
pub(crate) struct Mismatch {
    pub(crate) case: Case,
    pub(crate) step: usize,
    pub(crate) differences: Vec<Difference>,
    /// A file for each side, ours first.
    pub(crate) evidence: [PathBuf; 2],
}

#[derive(Default)]
pub(crate) struct BatchResult {
    pub(crate) mismatches: Vec<Mismatch>,
    /// For each case that was dropped early, the cause: a known difference, or a busy machine.
    pub(crate) cut_short: Vec<String>,
    pub(crate) facts: usize,
}

pub(crate) struct NodePair<'a> {
    pub(crate) ours: Side<'a>,
    pub(crate) upstream: Side<'a>,
    pub(crate) known_differences: KnownDifferences,
    pub(crate) cases_so_far: usize,
}

struct CaseRun<'a> {
    number: usize,
    case: &'a Case,
    /// The manifest, and the steps that have been taken.
    transcript: String,
    /// Whether the container `main` was running on upstream's node after the last step.
    main_is_running: bool,
    is_compared: bool,
}

impl NodePair<'_> {
    pub(crate) fn run(&mut self, cases: &[Case]) -> BatchResult {
        let numbered = cases.iter().zip(self.cases_so_far..);
        let mut runs: Vec<_> = numbered
            .map(|(case, number)| CaseRun {
                number,
                case,
                transcript: describe_manifest(&case.manifest()),
                main_is_running: false,
                is_compared: true,
            })
            .collect();
        self.cases_so_far += cases.len();
        self.on_both_sides(&runs, |side, run| side.prepare(run.number, run.case));

        let mut outcome = BatchResult::default();
        let rounds = cases
            .iter()
            .map(|case| case.steps.len())
            .max()
            .unwrap_or_default();
        for round in 0..rounds {
            let began = Instant::now();
            self.take_steps(&mut runs, round);
            self.settle(&runs);
            let settled = began.elapsed().as_secs();
            self.compare(&mut runs, round, &mut outcome);
            eprintln!(
                "step {round}: settled after {settled} s, compared after {} s",
                began.elapsed().as_secs()
            );
        }
        self.ours.clear_batch_records();
        self.upstream.clear_batch_records();
        outcome
    }

    fn take_steps(&self, runs: &mut [CaseRun<'_>], round: usize) {
        let step = |run: &CaseRun<'_>| run.case.steps.get(round).cloned().unwrap_or(Step::Nothing);
        for side in [&self.ours, &self.upstream] {
            side.clear_driver_faults();
            if runs.iter().any(|run| step(run) == Step::RestartKubelet) {
                side.node.sh("systemctl restart kubelet");
            }
        }
        // Pause both kubelets while a sandbox stops, since what they would do meanwhile depends on timing.
        let stops_sandbox = runs.iter().any(|run| step(run) == Step::StopSandbox);
        let signal_kubelets = |signal: &str| {
            for side in [&self.ours, &self.upstream]
                .into_iter()
                .filter(|_| stops_sandbox)
            {
                side.node.sh(&format!(
                    "systemctl kill --kill-whom=main --signal={signal} kubelet"
                ));
            }
        };
        signal_kubelets("STOP");
        let take_step =
            |side: &Side<'_>, run: &CaseRun<'_>| side.take_step(run.number, run.case, &step(run));
        // An exclusive CPU is taken first, since it changes the cpuset that the other containers are created with.
        let takes_cpu =
            |run: &CaseRun<'_>| step(run) == Step::Create && run.case.has_exclusive_cpu();
        let (first, others) = runs.split_at(usize::from(runs.first().is_some_and(takes_cpu)));
        if !first.is_empty() {
            self.on_both_sides(first, take_step);
            self.settle(first);
        }
        self.on_both_sides(others, take_step);
        signal_kubelets("CONT");
        for run in runs {
            run.transcript += &format!("\n{:?}", step(run));
            if !run.main_is_running {
                run.transcript += " while main does not run";
            }
        }
    }

    fn on_both_sides(&self, runs: &[CaseRun<'_>], action: impl Fn(&Side<'_>, &CaseRun<'_>) + Sync) {
        thread::scope(|scope| {
            for run in runs {
                for side in [&self.ours, &self.upstream] {
                    scope.spawn(|| action(side, run));
                }
            }
        });
    }

    fn classify(
        &self,
        run: &CaseRun<'_>,
        upstream: &Snapshot<'_>,
        found: Vec<Difference>,
    ) -> Classification {
        let status = &upstream.pod(run.number)["status"];
        let phase = status["phase"].as_str().unwrap_or("gone");
        let message = status["message"].text();
        self.known_differences.classify(
            &format!("{}\nupstream's is {phase}: {message}", run.transcript),
            found,
        )
    }

    /// Waits until the statuses have stopped changing, and either agree or have differed for
    /// `DIFFERENCE_CONFIRM_PERIOD`.
    fn settle(&self, runs: &[CaseRun<'_>]) {
        let began = Instant::now();
        let mut changed = Instant::now();
        let mut last = Vec::new();
        while began.elapsed() < STEP_TIMEOUT {
            sleep(seconds(1));
            let ours = Snapshot::of(&self.ours);
            let upstream = Snapshot::of(&self.upstream);
            let pods = runs
                .iter()
                .flat_map(|run| [ours.pod(run.number), upstream.pod(run.number)]);
            let versions: Vec<_> = pods
                .map(|pod| pod["metadata"]["resourceVersion"].clone())
                .collect();
            if versions != last {
                changed = Instant::now();
                last = versions;
            }
            if changed.elapsed() < SETTLE_PERIOD {
                continue;
            }
            let mut compared = runs.iter().filter(|run| run.is_compared);
            if compared.clone().any(|run| {
                awaits_restart(ours.pod(run.number)) || awaits_restart(upstream.pod(run.number))
            }) {
                continue;
            }
            let agree = compared.all(|run| {
                let found = differences(&ours.status(run.number), &upstream.status(run.number));
                !matches!(self.classify(run, &upstream, found), Classification::Unlisted(left) if !left.is_empty())
            });
            if agree || changed.elapsed() > DIFFERENCE_CONFIRM_PERIOD {
                return;
            }
        }
    }

    /// Compares all facts of each case. Files, events and clean-up may lag behind the status, so a case that differs is
    /// compared again for a while.
    fn compare(&self, runs: &mut [CaseRun<'_>], round: usize, outcome: &mut BatchResult) {
        let mut open: Vec<_> = runs.iter_mut().filter(|run| run.is_compared).collect();
        let mut improved = Instant::now();
        let mut fewest = usize::MAX;
        while !open.is_empty() {
            let is_last_attempt = improved.elapsed() > DIFFERENCE_CONFIRM_PERIOD;
            let ours = Snapshot::of(&self.ours);
            let upstream = Snapshot::of(&self.upstream);
            let our_node = ours.details();
            let upstream_node = upstream.details();
            open.retain_mut(|run| {
                if ours.hit_overload(run.number, &our_node)
                    || upstream.hit_overload(run.number, &upstream_node)
                {
                    run.is_compared = false;
                    outcome
                        .cut_short
                        .push("The runtime or a probe failed on a busy machine.".to_owned());
                    return false;
                }
                run.main_is_running = main_is_running(upstream.pod(run.number));
                let facts = ours.all_facts(run.number, &our_node);
                let mut found =
                    differences(&facts, &upstream.all_facts(run.number, &upstream_node));
                if ours.may_lack_events(run.number, &our_node)
                    || upstream.may_lack_events(run.number, &upstream_node)
                {
                    found.retain(|difference| !difference.path.starts_with("event"));
                }
                if SHORT_GRACE_PATTERN.is_match(&run.transcript) {
                    found.retain(|difference| !PRE_STOP_HOOK_FACTS.is_match(&difference.path));
                }
                match self.classify(run, &upstream, found) {
                    Classification::Unlisted(differences) if differences.is_empty() => {
                        outcome.facts += facts.len()
                    }
                    Classification::Unlisted(_) if !is_last_attempt => return true,
                    Classification::Unlisted(differences) => {
                        run.is_compared = false;
                        outcome.mismatches.push(Mismatch {
                            case: run.case.clone(),
                            step: round,
                            differences,
                            evidence: [
                                ours.save_evidence(run.number, &our_node),
                                upstream.save_evidence(run.number, &upstream_node),
                            ],
                        });
                    }
                    Classification::Diverged(entry) => {
                        run.is_compared = false;
                        outcome.cut_short.push(entry);
                    }
                }
                false
            });
            if open.len() < fewest {
                improved = Instant::now();
                fewest = open.len();
            }
            if !open.is_empty() {
                sleep(seconds(3));
            }
        }
    }
}

/// The manifest as text for the `when` patterns of `on_purpose.yaml`. It also lists the pod-level field names, so that
/// a pattern can tell them from a container's fields of the same name.
fn describe_manifest(manifest: &Value) -> String {
    let fields = manifest["spec"].as_object().into_iter().flatten();
    let names: Vec<_> = fields.map(|(name, _)| name.as_str()).collect();
    format!("{manifest}\nits spec has {}", names.join(" "))
}

fn main_is_running(pod: &Value) -> bool {
    let mut statuses = pod["status"]["containerStatuses"].items().iter();
    statuses.any(|status| status["name"] == "main" && status["state"]["running"].is_object())
}

fn awaits_restart(pod: &Value) -> bool {
    let lists = ["initContainerStatuses", "containerStatuses"];
    let mut statuses = lists.iter().flat_map(|list| pod["status"][list].items());
    statuses.any(|status| status["state"]["waiting"]["reason"] == "CrashLoopBackOff")
}
