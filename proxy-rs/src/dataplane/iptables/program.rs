//! Runs one of the iptables programs, within a time limit.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::dataplane::Error;

/// To write the rules of thousands of Services can take minutes.
const TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub(super) fn run(program: String, arguments: &[&str], input: &str) -> Result<String, Error> {
    let child = start(&program, arguments);
    match child.and_then(|child| finish(child, input, TIMEOUT)) {
        Ok(output) if output.status.success() => {
            Ok(String::from_utf8_lossy(&output.stdout).into_owned())
        }
        Ok(output) => {
            let complaint = String::from_utf8_lossy(&output.stderr);
            Err(Error::Program {
                program,
                message: complaint.lines().take(3).collect::<Vec<_>>().join(" "),
            })
        }
        Err(error) => Err(Error::Spawn(program, error)),
    }
}

/// In a group of its own, since on some nodes it is a script with children.
fn start(program: &str, arguments: &[&str]) -> io::Result<Child> {
    Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
}

fn finish(mut child: Child, input: &str, limit: Duration) -> io::Result<Output> {
    let (stdin, group) = (child.stdin.take(), Pid::from_child(&child));
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        // A program that stops reading has failed, and says why.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        let killer = scope.spawn(move || {
            ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout)
                && kill_process_group(group, Signal::KILL).is_ok()
        });
        let output = child.wait_with_output();
        drop(running);
        if killer.join().unwrap_or_default() {
            return Err(io::Error::other(format!("it was killed after {limit:?}")));
        }
        output
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_killed_with_its_children() {
        let child = start("sh", &["-c", "sleep 600; true"]).unwrap();
        let unread_input = "rule\n".repeat(100_000);
        let error = finish(child, &unread_input, Duration::from_millis(100)).unwrap_err();
        assert_eq!(error.to_string(), "it was killed after 100ms");
    }
}
