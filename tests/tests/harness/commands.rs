//! A command that breaks has not said no.

use std::process::Command;

use blackbox::{Output, run};

pub fn sh(script: &str) -> Output {
    run(Command::new("sh").args(["-c", script]), b"hay")
}

#[test]
fn a_search_says_yes_or_no() {
    assert!(sh("grep hay").says_yes());
    assert!(!sh("grep needle").says_yes());
}

#[test]
#[should_panic(expected = "neither yes nor no")]
fn a_missing_program_is_not_a_no() {
    sh("gerp needle").says_yes();
}

#[test]
#[should_panic(expected = "neither yes nor no")]
fn a_complaint_is_not_a_no() {
    sh("cat /no/such/file | grep needle").says_yes();
}
