//! The flags that k3s gave its embedded kubelet in its present run. It tells them only in its log.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use component::atomic_file;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::K3s;

/// A run of k3s outlasts its first log lines, and our daemon may have to start again after they are gone.
const SAVED_RUN: &str = "/run/kubelet-rs.k3s-flags";

#[derive(Deserialize, Serialize)]
struct SavedRun {
    invocation_id: String,
    flags: Vec<String>,
}

pub(super) fn read(k3s: &K3s) -> Result<Option<Vec<String>>> {
    let Some(invocation_id) = k3s.unit.invocation_id() else {
        return Ok(None);
    };
    if let Some(saved) = read_saved()
        && saved.invocation_id == invocation_id
    {
        return Ok(Some(saved.flags));
    }
    let from_file = || {
        let file = File::open(k3s.log_file()?).ok()?;
        first_in(file, k3s.unit.started_at_second())
    };
    let from_journal = from_journal(invocation_id).context("cannot run journalctl")?;
    Ok(from_journal.or_else(from_file))
}

/// The flags of the last run since the boot that our daemon has started in, even if that run has ended.
pub(in crate::commands) fn last_kubelet_flags() -> Option<Vec<String>> {
    read_saved().map(|run| run.flags)
}

fn read_saved() -> Option<SavedRun> {
    serde_json::from_slice(&fs::read(SAVED_RUN).ok()?).ok()
}

pub(super) fn save(k3s: &K3s, flags: &[String]) -> io::Result<()> {
    let run = SavedRun {
        invocation_id: k3s.unit.invocation_id().unwrap_or_default().to_owned(),
        flags: flags.to_vec(),
    };
    atomic_file::write(Path::new(SAVED_RUN), &serde_json::to_vec(&run)?, 0o600)
}

fn from_journal(invocation_id: &str) -> io::Result<Option<Vec<String>>> {
    let mut journalctl = Command::new("journalctl")
        .args(["--quiet", "--output=cat"])
        .arg(format!("_SYSTEMD_INVOCATION_ID={invocation_id}"))
        .stdout(Stdio::piped())
        .spawn()?;
    let log = journalctl.stdout.take();
    let flags = log.and_then(|log| first_in(log, i64::MIN));
    journalctl.kill()?;
    journalctl.wait()?;
    Ok(flags)
}

/// The first such line counts, and only as a whole, because a server also logs text that its users wrote.
fn first_in(log: impl Read, since_second: i64) -> Option<Vec<String>> {
    let mut lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
    lines.find_map(|line| {
        let line = str::from_utf8(&line).ok()?.strip_prefix("time=\"")?;
        let (time, quoted) = line.split_once("\" level=info msg=")?;
        let message: String = serde_json::from_str(quoted).ok()?;
        let flags = message.strip_prefix("Running kubelet --")?;
        (time.parse::<Timestamp>().ok()?.as_second() >= since_second).then(|| split_flags(flags))
    })
}

/// k3s joins flags of the form `--name=value` with spaces, which a value may hold too.
fn split_flags(joined: &str) -> Vec<String> {
    let mut flags: Vec<String> = Vec::new();
    for part in joined.split(" --") {
        let is_flag = part
            .split_once('=')
            .is_some_and(|(name, _)| !name.contains(' '));
        match flags.last_mut() {
            Some(last) if !is_flag => *last += &format!(" --{part}"),
            _ => flags.push(format!("--{part}")),
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_line_of_this_run_counts() {
        let log = r#"time="1970-01-01T00:00:05Z" level=info msg="Running kubelet --earlier=1"
I0101 pod="time="1970-01-01T00:00:10Z" level=info msg="Running kubelet --forged=1"
time="1970-01-01T00:00:10Z" level=info msg="Running kube-proxy --proxy-mode=iptables"
time="1970-01-01T01:00:10+01:00" level=info msg="Running kubelet --a= --b=x \"y\" -- z --c=100%"
time="1970-01-01T00:00:11Z" level=info msg="Running kubelet --later=1"
"#;
        let expected = ["--a=", r#"--b=x "y" -- z"#, "--c=100%"];
        assert_eq!(first_in(log.as_bytes(), 10).unwrap(), expected);
        assert_eq!(first_in(log.as_bytes(), 12), None);
    }
}
