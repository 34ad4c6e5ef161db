//! Takes many cases through their steps together, on both sides, and compares them after each.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use blackbox::{Value, View, seconds};
use regex::Regex;

use crate::case::{Case, Step};
use crate::facts::{Difference, differences};
use crate::observe::Snapshot;
use crate::on_purpose::{Judgement, OnPurpose};
use crate::side::Side;

/// A status that has not changed for this long has settled. It is longer than any probe that a step switches.
const QUIET: Duration = seconds(5);
/// How long a difference must last, with nothing changing on either node, before it counts.
/// Upstream looks again at each pod within 15 s.
const LASTING: Duration = seconds(20);
/// Longer than the back-off after any step.
const LONGEST_STEP: Duration = seconds(150);

/// Both kubelets give a `preStop` hook at least a second, and on a busy machine how far it gets in that is chance.
static SHORT_GRACE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"grace_seconds: Some\(0\)|"terminationGracePeriodSeconds":1\b"#)
        .expect("a pattern")
});
static OF_PRE_STOP_HOOK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^event Warning FailedPreStopHook|^request\./(fail|$)").expect("a pattern")
});

/// The differences of one case, at the first step that showed any.
pub(crate) struct Finding {
    pub(crate) case: Case,
    pub(crate) step: usize,
    pub(crate) differences: Vec<Difference>,
    /// A file for each side, ours first.
    pub(crate) evidence: [PathBuf; 2],
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) findings: Vec<Finding>,
    /// Why each case was followed only so far: a difference on purpose, or a busy machine.
    pub(crate) cut_short: Vec<String>,
    pub(crate) facts: usize,
}

pub(crate) struct Pair<'a> {
    pub(crate) ours: Side<'a>,
    pub(crate) upstream: Side<'a>,
    pub(crate) on_purpose: OnPurpose,
    pub(crate) cases_so_far: usize,
}

struct Run<'a> {
    number: usize,
    case: &'a Case,
    /// The manifest, and the steps that have been taken.
    story: String,
    /// On upstream's node, after the last step.
    main_runs: bool,
    is_compared: bool,
}

impl Pair<'_> {
    pub(crate) fn run(&mut self, cases: &[Case]) -> Outcome {
        let numbered = cases.iter().zip(self.cases_so_far..);
        let mut runs: Vec<_> = numbered
            .map(|(case, number)| Run {
                number,
                case,
                story: introduction(&case.manifest()),
                main_runs: false,
                is_compared: true,
            })
            .collect();
        self.cases_so_far += cases.len();
        self.on_both_sides(&runs, |side, run| side.prepare(run.number, run.case));

        let mut outcome = Outcome::default();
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
        self.ours.forget_batch();
        self.upstream.forget_batch();
        outcome
    }

    fn take_steps(&self, runs: &mut [Run<'_>], round: usize) {
        let step = |run: &Run<'_>| run.case.steps.get(round).cloned().unwrap_or(Step::Nothing);
        for side in [&self.ours, &self.upstream] {
            side.mend_driver();
            if runs.iter().any(|run| step(run) == Step::RestartKubelet) {
                side.node.sh("systemctl restart kubelet");
            }
        }
        // A sandbox takes a while to stop, and what a kubelet does meanwhile is chance.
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
        self.on_both_sides(runs, |side, run| {
            side.take(run.number, run.case, &step(run))
        });
        signal_kubelets("CONT");
        for run in runs {
            run.story += &format!("\n{:?}", step(run));
            if !run.main_runs {
                run.story += " while main does not run";
            }
        }
    }

    fn on_both_sides(&self, runs: &[Run<'_>], action: impl Fn(&Side<'_>, &Run<'_>) + Sync) {
        thread::scope(|scope| {
            for run in runs {
                for side in [&self.ours, &self.upstream] {
                    scope.spawn(|| action(side, run));
                }
            }
        });
    }

    fn judge(&self, run: &Run<'_>, upstream: &Snapshot<'_>, found: Vec<Difference>) -> Judgement {
        let status = &upstream.pod(run.number)["status"];
        let phase = status["phase"].as_str().unwrap_or("gone");
        let message = status["message"].text();
        self.on_purpose.judge(
            &format!("{}\nupstream's is {phase}: {message}", run.story),
            found,
        )
    }

    /// Waits until no status changes, and either all agree or those that do not have had their time.
    fn settle(&self, runs: &[Run<'_>]) {
        let began = Instant::now();
        let mut changed = Instant::now();
        let mut last = Vec::new();
        while began.elapsed() < LONGEST_STEP {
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
            if changed.elapsed() < QUIET {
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
                !matches!(self.judge(run, &upstream, found), Judgement::Unlisted(left) if !left.is_empty())
            });
            if agree || changed.elapsed() > LASTING {
                return;
            }
        }
    }

    /// Files, events and clean-up may follow the status by a while, so a case that differs is looked at again.
    fn compare(&self, runs: &mut [Run<'_>], round: usize, outcome: &mut Outcome) {
        let mut open: Vec<_> = runs.iter_mut().filter(|run| run.is_compared).collect();
        let mut improved = Instant::now();
        let mut fewest = usize::MAX;
        while !open.is_empty() {
            let is_last_look = improved.elapsed() > LASTING;
            let ours = Snapshot::of(&self.ours);
            let upstream = Snapshot::of(&self.upstream);
            let our_node = ours.details();
            let upstream_node = upstream.details();
            open.retain_mut(|run| {
                if ours.met_overload(run.number, &our_node)
                    || upstream.met_overload(run.number, &upstream_node)
                {
                    run.is_compared = false;
                    outcome
                        .cut_short
                        .push("The runtime or a probe failed on a busy machine.".to_owned());
                    return false;
                }
                run.main_runs = main_runs(upstream.pod(run.number));
                let facts = ours.everything(run.number, &our_node);
                let mut found =
                    differences(&facts, &upstream.everything(run.number, &upstream_node));
                if ours.may_lack_events(run.number, &our_node)
                    || upstream.may_lack_events(run.number, &upstream_node)
                {
                    found.retain(|difference| !difference.path.starts_with("event"));
                }
                if SHORT_GRACE.is_match(&run.story) {
                    found.retain(|difference| !OF_PRE_STOP_HOOK.is_match(&difference.path));
                }
                match self.judge(run, &upstream, found) {
                    Judgement::Unlisted(differences) if differences.is_empty() => {
                        outcome.facts += facts.len()
                    }
                    Judgement::Unlisted(_) if !is_last_look => return true,
                    Judgement::Unlisted(differences) => {
                        run.is_compared = false;
                        outcome.findings.push(Finding {
                            case: run.case.clone(),
                            step: round,
                            differences,
                            evidence: [
                                ours.save_evidence(run.number, &our_node),
                                upstream.save_evidence(run.number, &upstream_node),
                            ],
                        });
                    }
                    Judgement::PartedWays(entry) => {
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

/// The spec's own fields are named apart, since a container has fields of the same names.
fn introduction(manifest: &Value) -> String {
    let fields = manifest["spec"].as_object().into_iter().flatten();
    let names: Vec<_> = fields.map(|(name, _)| name.as_str()).collect();
    format!("{manifest}\nits spec has {}", names.join(" "))
}

fn main_runs(pod: &Value) -> bool {
    let mut statuses = pod["status"]["containerStatuses"].items().iter();
    statuses.any(|status| status["name"] == "main" && status["state"]["running"].is_object())
}

fn awaits_restart(pod: &Value) -> bool {
    let lists = ["initContainerStatuses", "containerStatuses"];
    let mut statuses = lists.iter().flat_map(|list| pod["status"][list].items());
    statuses.any(|status| status["state"]["waiting"]["reason"] == "CrashLoopBackOff")
}
