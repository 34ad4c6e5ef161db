//! Makes a case as small as it can be while it still shows its difference.

use crate::batch::{Mismatch, NodePair};
use crate::case::{Case, Step};
use crate::features::manifest;

/// A feature or a step, by its index.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Feature(usize),
    Step(usize),
}

/// Removes the features and steps that the difference does not need. All candidates run in one batch, which takes about
/// as long as one case.
pub(crate) fn shrink(pair: &mut NodePair<'_>, mut mismatch: Mismatch) -> Mismatch {
    let kind = mismatch.differences[0].kind();
    let mut still_showing = |cases: Vec<Case>| {
        let mut mismatches = pair.run(&cases).mismatches;
        mismatches.retain(|mismatch| {
            mismatch
                .differences
                .iter()
                .any(|difference| difference.kind() == kind)
        });
        mismatches
    };
    let case = mismatch.case.clone();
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
        .filter(|(_, case)| showing.iter().any(|mismatch| mismatch.case == *case))
        .map(|(part, _)| *part)
        .collect();

    // Parts that can each be removed alone may not be removable together, so try removing more and more of them.
    let smaller = (1..=needless.len()).filter_map(|count| without(&case, &needless[..count]));
    if let Some(smallest) = still_showing(smaller.collect())
        .into_iter()
        .min_by_key(|mismatch| size(&mismatch.case))
    {
        mismatch = smallest;
    }
    mismatch
}

/// Whether shrinking may remove this step. A restart affects the whole batch, and deletions keep the nodes from filling
/// up.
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

/// The case without these parts. None if a remaining feature depends on one of them.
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
