//! Runs the node's own tools, for what has no system call: mount helpers, `mkfs`, `fsck`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use component::GoDuration;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::{blocking, make_folder, mounts};
use crate::volumes::error::{Error, FileResult};

/// An NFS mount goes on trying for two minutes by default.
const USUAL_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// For a tool whose time grows with the size of the disk.
pub(crate) const WHOLE_DISK_TIMEOUT: Duration = Duration::from_secs(6 * 60 * 60);

pub(crate) struct Tool {
    command: Command,
    timeout: Duration,
}

impl Tool {
    pub(crate) fn new(
        program: &str,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Self {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        Self {
            command,
            timeout: USUAL_TIMEOUT,
        }
    }

    pub(crate) fn limited_to(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// What the tool printed, if it ends with success or with one of the `accepted` codes.
    pub(crate) async fn run(self, accepted: &[i32]) -> Result<String, Error> {
        self.run_until(&CancellationToken::new(), accepted).await
    }

    /// Kills the tool and its helpers on `stop` or at its time limit, and returns only once they are gone.
    async fn run_until(
        mut self,
        stop: &CancellationToken,
        accepted: &[i32],
    ) -> Result<String, Error> {
        let child = self.command.spawn().at("run", self.program())?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let mut ended = std::pin::pin!(child.wait_with_output());
        let error = tokio::select! {
            output = &mut ended => return self.judge(&output.at("run", self.program())?, accepted),
            () = stop.cancelled() => Error::Stopped,
            () = tokio::time::sleep(self.timeout) => Error::Command {
                command: self.program().display().to_string(),
                output: format!("it was killed after {}", GoDuration(self.timeout)),
            },
        };
        if let Some(Err(error)) = group.map(|group| kill_process_group(group, Signal::KILL)) {
            tracing::debug!(%error, "the tool has ended by itself");
        }
        ended.await.at("wait for", self.program())?;
        Err(error)
    }

    fn program(&self) -> &Path {
        Path::new(self.command.as_std().get_program())
    }

    fn judge(&self, output: &Output, accepted: &[i32]) -> Result<String, Error> {
        if output.status.success()
            || output
                .status
                .code()
                .is_some_and(|code| accepted.contains(&code))
        {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        // The arguments are left out, since mount options can hold passwords.
        let printed = String::from_utf8_lossy(if output.stderr.is_empty() {
            &output.stdout
        } else {
            &output.stderr
        });
        let output = format!(
            "{}: {}",
            output.status,
            printed.split_whitespace().collect::<Vec<_>>().join(" ")
        );
        Err(Error::Command {
            command: self.program().display().to_string(),
            output,
        })
    }
}

pub(crate) async fn is_mounted(path: &Path) -> Result<bool, Error> {
    let path = path.to_owned();
    blocking(move || mounts::is_mount_point(&path)).await
}

/// Mounts on a folder that is made for it, unless something is mounted there already.
pub(crate) async fn mount(
    file_system: &str,
    source: impl AsRef<OsStr>,
    target: &Path,
    options: &[String],
    stop: &CancellationToken,
) -> Result<(), Error> {
    if is_mounted(target).await? {
        return Ok(());
    }
    let folder = target.to_owned();
    blocking(move || make_folder(&folder)).await?;
    let mut tool = Tool::new("mount", ["-t", file_system]);
    if !options.is_empty() {
        tool = tool.arg("-o").arg(options.join(","));
    }
    tool.arg("--")
        .arg(source)
        .arg(target)
        .run_until(stop, &[])
        .await
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_carries_what_the_tool_said() {
        let failing = || {
            Tool::new(
                "sh",
                ["-c", "echo fine; echo 'no such\nshare' >&2; exit 32"],
            )
        };
        assert_eq!(
            failing().run(&[]).await.unwrap_err().to_string(),
            "`sh` failed: exit status: 32: no such share"
        );
        assert_eq!(failing().run(&[32]).await.unwrap(), "fine\n");
    }

    #[tokio::test]
    async fn a_tool_that_hangs_is_killed_with_its_helpers() {
        let tool = Tool::new("sh", ["-c", "sleep 600; true"]);
        let outcome = tool.limited_to(Duration::from_millis(100)).run(&[]).await;
        assert_eq!(
            outcome.unwrap_err().to_string(),
            "`sh` failed: it was killed after 100ms"
        );
    }

    #[tokio::test]
    async fn stopping_ends_the_helpers_of_a_tool_too() {
        let stop = CancellationToken::new();
        let pause = Duration::from_millis(100);
        let running = tokio::time::timeout(
            pause * 300,
            Tool::new("sh", ["-c", "sleep 600; true"]).run_until(&stop, &[]),
        );
        let (result, ()) = tokio::join!(running, async {
            tokio::time::sleep(pause).await;
            stop.cancel();
        });
        assert!(matches!(result, Ok(Err(Error::Stopped))));
    }
}
