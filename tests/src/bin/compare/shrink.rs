//! Makes a case as small as it can be while it still shows its difference.

use crate::batch::{Finding, Pair};
use crate::case::{Case, Step};
use crate::features::manifest;

/// A feature or a step, by its index.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Feature(usize),
    Step(usize),
}

/// A batch takes about as long as one case, so each tries all the ways to be smaller at once.
pub(crate) fn shrink(pair: &mut Pair<'_>, mut finding: Finding) -> Finding {
    let kind = finding.differences[0].kind();
    let mut still_showing = |cases: Vec<Case>| {
        let mut findings = pair.run(&cases).findings;
        findings.retain(|finding| {
            finding
                .differences
                .iter()
                .any(|difference| difference.kind() == kind)
        });
        findings
    };
    let case = finding.case.clone();
    let features = (0..case.features.len()).map(Part::Feature);
    let steps = (1..case.steps.len() - 1)
        .filter(|index| is_optional(&case.steps[*index]))
        .map(Part::Step);
    let candidates: Vec<_> = features
        .chain(steps)
        .filter_map(|part| Some((part, without(&case, &[part])?)))
        .collect();
    let showing = still_showing(candidates.iter().map(|(_, case)| case.clone()).collect());
    let needless: Vec<_> = candidates
        .iter()
        .filter(|(_, case)| showing.iter().any(|finding| finding.case == *case))
        .map(|(part, _)| *part)
        .collect();

    // Either of two parts may be enough, so that not all of them can go.
    let smaller = (1..=needless.len()).filter_map(|count| without(&case, &needless[..count]));
    if let Some(smallest) = still_showing(smaller.collect())
        .into_iter()
        .min_by_key(|finding| size(&finding.case))
    {
        finding = smallest;
    }
    finding
}

/// A restart happens to the whole batch, and a deletion keeps the nodes from filling up.
fn is_optional(step: &Step) -> bool {
    !matches!(
        step,
        Step::Nothing
            | Step::RestartKubelet
            | Step::Delete { .. }
            | Step::DeleteWhileDriverFails(_)
    )
}

fn size(case: &Case) -> usize {
    case.features.len() + case.steps.iter().filter(|step| is_optional(step)).count()
}

/// None if another feature needs one of them.
fn without(case: &Case, parts: &[Part]) -> Option<Case> {
    let features = case
        .features
        .iter()
        .enumerate()
        .filter(|(index, _)| !parts.contains(&Part::Feature(*index)));
    let steps = case.steps.iter().enumerate().map(|(index, step)| {
        match parts.contains(&Part::Step(index)) {
            true => Step::Nothing,
            false => step.clone(),
        }
    });
    let smaller = Case {
        features: features.map(|(_, feature)| feature.clone()).collect(),
        steps: steps.collect(),
    };
    manifest(&smaller.features).map(|_| smaller)
}
