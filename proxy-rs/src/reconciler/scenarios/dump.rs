//! Renders a dump: for each step and mode, how the kernel's rules differ from those after the previous step.

use std::collections::BTreeSet;

use super::StepResult;
use super::file::Scenario;
use crate::config::ProxyMode;
use crate::dataplane::fake::Listing;

/// In a longer chain, set or map, unchanged lines are omitted.
const MAX_LINES_IN_FULL: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Edit {
    Kept,
    Removed,
    Added,
}

pub(super) fn render(scenario: &Scenario, run: impl Fn(ProxyMode) -> Vec<StepResult>) -> String {
    let modes = [ProxyMode::Nftables, ProxyMode::Iptables, ProxyMode::Ebpf];
    let mut results = modes.map(run);
    let [nftables, _, ebpf] = &mut results;
    for (nftables, ebpf) in nftables.iter().zip(ebpf) {
        remove_shared_sections(&mut ebpf.listing, &nftables.listing);
    }
    for result in results.iter_mut().flatten() {
        let listing = &mut result.listing;
        listing.retain(|_, section| scenario.skeleton || !section.is_base);
    }

    let empty = Listing::new();
    let mut text = String::new();
    for (index, step) in scenario.steps.iter().enumerate() {
        text += &format!("# {}\n\n", step.name);
        let events = &results[0][index].events;
        for event in events {
            text += &format!("Event for {event}\n\n");
        }
        for (mode, results) in modes.iter().zip(&results) {
            let result = &results[index];
            assert_eq!(result.events, *events);
            let before = results[..index].last().map_or(&empty, |it| &it.listing);
            let sync_kind = if result.was_full_sync {
                "full sync"
            } else {
                "partial sync"
            };
            text += &format!("## {}, {sync_kind}\n", mode.name());
            text += &changes(before, &result.listing);
            text += "\n";
        }
    }
    text.trim_end().to_owned() + "\n"
}

/// `ebpf` mode has the same table as `nftables` mode, so only the sections that differ are shown.
fn remove_shared_sections(ebpf: &mut Listing, nftables: &Listing) {
    for (title, section) in nftables {
        assert!(ebpf.contains_key(title), "ebpf mode lacks {title}");
        if ebpf[title] == *section {
            ebpf.remove(title);
        }
    }
}

pub(super) fn changes(before: &Listing, after: &Listing) -> String {
    let titles: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let mut text = String::new();
    for title in titles {
        match (before.get(title), after.get(title)) {
            (_, None) => text += &format!("- {title}\n"),
            (None, Some(new)) => {
                text += &format!("+ {title}\n");
                text.extend(new.lines.iter().map(|line| format!("+     {line}\n")));
            }
            (Some(old), Some(new)) if old == new => {}
            (Some(old), Some(new)) => {
                text += &format!("  {title}\n");
                for (edit, line) in diff(&old.lines, &new.lines) {
                    let sign = match edit {
                        Edit::Kept if new.lines.len() > MAX_LINES_IN_FULL => continue,
                        Edit::Kept => ' ',
                        Edit::Removed => '-',
                        Edit::Added => '+',
                    };
                    text += &format!("{sign}     {line}\n");
                }
            }
        }
    }
    text
}

/// The lines in which two dumps differ, each with its number in the first, and the headings.
pub(super) fn mismatch(expected: &str, found: &str) -> String {
    let expected: Vec<_> = expected.split('\n').collect();
    let found: Vec<_> = found.split('\n').collect();
    let mut text = String::new();
    let mut number = 0;
    for (edit, line) in diff(&expected, &found) {
        number += usize::from(edit != Edit::Added);
        let sign = match edit {
            Edit::Kept if line.starts_with('#') => ' ',
            Edit::Kept => continue,
            Edit::Removed => '<',
            Edit::Added => '>',
        };
        text += &format!("{number:4} {sign} {line}\n");
    }
    text
}

/// The fewest edits, by the longest common subsequence.
fn diff<'a, T: PartialEq>(old: &'a [T], new: &'a [T]) -> Vec<(Edit, &'a T)> {
    // The length of that subsequence in `old[i..]` and `new[j..]`.
    let mut common = vec![vec![0; new.len() + 1]; old.len() + 1];
    for i in (0..old.len()).rev() {
        for j in (0..new.len()).rev() {
            common[i][j] = if old[i] == new[j] {
                common[i + 1][j + 1] + 1
            } else {
                common[i + 1][j].max(common[i][j + 1])
            };
        }
    }
    let mut edits = Vec::new();
    let mut i = 0;
    let mut j = 0;
    while i < old.len() || j < new.len() {
        if old.get(i) == new.get(j) {
            edits.push((Edit::Kept, &old[i]));
            i += 1;
            j += 1;
        } else if j == new.len() || (i < old.len() && common[i + 1][j] >= common[i][j + 1]) {
            edits.push((Edit::Removed, &old[i]));
            i += 1;
        } else {
            edits.push((Edit::Added, &new[j]));
            j += 1;
        }
    }
    edits
}

#[test]
fn a_mismatch_shows_the_headings_and_the_lines_that_differ() {
    assert_eq!(
        mismatch("# step\na\nb\nc", "# step\na\nB\nc\nd"),
        "   1   # step\n   3 < b\n   3 > B\n   4 > d\n"
    );
}
