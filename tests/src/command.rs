//! Running programs.

use std::io::{Read, Seek, Write};
use std::process::{Command, Stdio};

/// How a program ended.
#[derive(Debug)]
pub struct Output {
    pub command: String,
    pub success: bool,
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    fn of(command: &Command, ended: std::io::Result<std::process::Output>) -> Self {
        let output = ended.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self {
            command: format!("{command:?}"),
            success: output.status.success(),
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// The result of a program such as `test`, `grep` or `pgrep`. Panics on any other failure than a silent exit code
    /// 1, so that a broken command is not taken for a no.
    #[track_caller]
    pub fn says_yes(&self) -> bool {
        let says_no = self.code == Some(1) && self.stderr.is_empty();
        assert!(self.success || says_no, "neither yes nor no: {self:?}");
        self.success
    }

    /// The standard output, without its last line break. Panics if the program failed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(
            self.success,
            "{} failed:\n{}{}",
            self.command, self.stdout, self.stderr
        );
        self.stdout.trim_end_matches('\n').to_owned()
    }
}

/// Runs a program to its end, with the given standard input.
pub fn run(command: &mut Command, input: &[u8]) -> Output {
    let mut stdin = tempfile::tempfile().expect("a temporary file");
    stdin
        .write_all(input)
        .and_then(|()| stdin.rewind())
        .expect("room for the input");
    let ended = command.stdin(stdin).output();
    Output::of(command, ended)
}

/// Runs a program that first prints an empty line and waits for one in return. That line is not part of the output.
pub(crate) fn run_with_handshake(command: &mut Command) -> Output {
    let started = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn();
    let ended = started.and_then(|mut child| {
        // An I/O error here means that the program has failed, which its exit status reports.
        if child
            .stdout
            .as_mut()
            .expect("a pipe")
            .read_exact(&mut [0])
            .is_ok()
        {
            child.stdin.as_mut().expect("a pipe").write_all(b"\n").ok();
        }
        child.wait_with_output()
    });
    Output::of(command, ended)
}

/// A child process that is killed when this is dropped.
pub struct BackgroundProcess(pub std::process::Child);

impl BackgroundProcess {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().expect("a program"))
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
