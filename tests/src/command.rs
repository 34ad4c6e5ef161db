//! Running programs.

use std::io::{Seek, Write};
use std::process::Command;

/// How a program ended.
#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output, without its last line break. Panics if the program failed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.success, "{} failed:\n{}{}", self.command, self.stdout, self.stderr);
        self.stdout.trim_end_matches('\n').to_owned()
    }
}

/// Runs a program to its end, with the given standard input.
pub fn run(command: &mut Command, input: &[u8]) -> Output {
    let mut stdin = tempfile::tempfile().expect("a temporary file");
    stdin.write_all(input).and_then(|()| stdin.rewind()).expect("room for the input");
    let output = command.stdin(stdin).output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    Output {
        command: format!("{command:?}"),
        success: output.status.success(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}
