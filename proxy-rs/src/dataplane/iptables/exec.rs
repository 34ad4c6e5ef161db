//! Runs an iptables program with a timeout.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::dataplane::Error;

/// Writing the rules of thousands of Services can take minutes.
const EXEC_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const MAX_STDERR_LINES: usize = 3;

pub(super) fn run(program: String, arguments: &[&str], input: &str) -> Result<String, Error> {
    let child = spawn(&program, arguments);
    match child.and_then(|child| wait_with_timeout(child, input, EXEC_TIMEOUT)) {
        Ok(output) if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        }
        Ok(output) => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            Err(Error::ProgramFailed {
                program,
                message: stderr
                    .lines()
                    .take(MAX_STDERR_LINES)
                    .collect::<Vec<_>>()
                    .join(" "),
            })
        }
        Err(error) => Err(Error::Spawn(program, error)),
    }
}

/// The program gets its own process group so that a timeout also kills its children. On some nodes it is a wrapper
/// script.
fn spawn(program: &str, arguments: &[&str]) -> io::Result<Child> {
    Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
}

fn wait_with_timeout(mut child: Child, input: &str, timeout: Duration) -> io::Result<Output> {
    let stdin = child.stdin.take();
    let group = Pid::from_child(&child);
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // A write error is ignored: it means that the program has exited, and its stderr says why.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        let killer = scope.spawn(move || {
            ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout)
                && kill_process_group(group, Signal::KILL).is_ok()
        });
        let output = child.wait_with_output();
        // Closing the channel cancels the timeout.
        drop(running);
        if killer.join().unwrap_or_default() {
            return Err(io::Error::other(format!("it was killed after {timeout:?}")));
        }
        output
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_killed_with_its_children() {
        let child = spawn("sh", &["-c", "sleep 600; true"]).unwrap();
        let unread_input = "rule\n".repeat(100_000);
        let error =
            wait_with_timeout(child, &unread_input, Duration::from_millis(100)).unwrap_err();
        assert_eq!(error.to_string(), "it was killed after 100ms");
    }
}
