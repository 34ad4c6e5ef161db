//! `says_yes` must not take a broken command for a no.

use std::process::Command;

use blackbox::{Output, run};

pub fn sh(script: &str) -> Output {
    run(Command::new("sh").args(["-c", script]), b"hay")
}

#[test]
fn says_yes_follows_the_exit_code_of_grep() {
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
fn output_on_stderr_is_not_a_no() {
    sh("cat /no/such/file | grep needle").says_yes();
}
