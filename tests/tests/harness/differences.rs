//! The manual's table of differences must match the list that `make compare` uses.

use blackbox::{ObjectExt, lab, yaml};

#[test]
fn the_manual_has_the_differences_on_purpose_and_no_others() {
    let read = |path: &str| std::fs::read_to_string(lab::repository().join(path)).unwrap();
    let listed = yaml(&read("tests/src/bin/compare/on_purpose.yaml"));
    let rows = listed.items().iter().map(|entry| {
        format!(
            "| {} | {} |\n",
            entry["ours"].text(),
            entry["upstream"].text()
        )
    });
    let table = format!(
        "| kubelet-rs | Upstream |\n|---|---|\n{}\n",
        String::from_iter(rows)
    );
    assert!(
        read("docs/differences.md").contains(&table),
        "docs/differences.md should have:\n{table}"
    );
}
