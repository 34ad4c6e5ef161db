//! The manual's table of features by release agrees with the gates, and names tests that exist.

use std::fs;
use std::path::Path;

use component::features::{Features, Gate, Release};

/// Each row's gate, first release and test.
fn rows(repository: &Path) -> Vec<[String; 3]> {
    let page = fs::read_to_string(repository.join("docs/releases.md")).expect("the page");
    let lines = page
        .lines()
        .skip_while(|line| !line.starts_with("| Feature |"));
    let rows = lines.skip(2).take_while(|line| line.starts_with('|'));
    rows.map(|row| {
        let cells: Vec<_> = row.split('|').collect();
        [2, 3, 5].map(|column| cells[column].trim_matches([' ', '`']).to_owned())
    })
    .collect()
}

fn first_release(gate: Gate) -> Option<Release> {
    let mut releases = Release::ALL.into_iter();
    releases.find(|release| Features::of(*release).enabled(gate))
}

#[test]
fn every_feature_that_a_release_turns_on_has_a_row_and_a_test() {
    // Checkouts may share a target directory, so the path is not compiled in.
    let package = std::env::var("CARGO_MANIFEST_DIR").expect("cargo's variable");
    let repository = Path::new(&package).join("..");
    let rows = rows(&repository);
    let mut source = String::new();
    for folder in ["kubelet-rs/src", "proxy-rs/src", "tests/tests"] {
        for entry in walkdir::WalkDir::new(repository.join(folder)) {
            source += &fs::read_to_string(entry.expect("an entry").path()).unwrap_or_default();
        }
    }
    for [gate, release, test] in &rows {
        assert!(source.contains(&format!("fn {test}(")), "no test {test}");
        if !gate.is_empty() {
            let first = Gate::named(gate).and_then(first_release);
            assert_eq!(first, release.parse().ok(), "{gate}");
        }
    }
    for &gate in Gate::ALL {
        let has_row = rows.iter().any(|[name, ..]| name == gate.name());
        let is_new = first_release(gate) > Some(Release::OLDEST);
        assert!(has_row || !is_new, "{gate} has no row");
    }
}
