//! Runs the node's programs for operations that have no system call: mount helpers, `mkfs`, `fsck`.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use component::{GoDuration, blocking};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::files::create_dir_all;
use super::mounts;
use crate::volumes::error::{Error, FileResult};

/// Longer than the two minutes for which an NFS mount retries by default.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// For programs whose run time grows with the size of the disk.
pub(crate) const WHOLE_DISK_TIMEOUT: Duration = Duration::from_secs(6 * 60 * 60);

pub(crate) struct HostCommand {
    command: Command,
    timeout: Duration,
}

impl HostCommand {
    pub(crate) fn new(
        program: impl AsRef<OsStr>,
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
            timeout: DEFAULT_TIMEOUT,
        }
    }

    pub(crate) fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Returns the standard output if the program succeeds, or exits with one of the `accepted` codes.
    pub(crate) async fn run(self, accepted: &[i32]) -> Result<String, Error> {
        self.run_until(&CancellationToken::new(), accepted).await
    }

    /// Kills the program's process group on `stop` or on timeout, and then waits for it to exit.
    async fn run_until(
        mut self,
        stop: &CancellationToken,
        accepted: &[i32],
    ) -> Result<String, Error> {
        let child = self.command.spawn().with_path("run", self.program())?;
        let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let mut exited = std::pin::pin!(child.wait_with_output());
        let error = tokio::select! {
            output = &mut exited => return self.check_output(&output.with_path("run", self.program())?, accepted),
            () = stop.cancelled() => Error::Stopped,
            () = tokio::time::sleep(self.timeout) => Error::Command {
                command: self.program().display().to_string(),
                output: format!("it was killed after {}", GoDuration(self.timeout)),
            },
        };
        if let Some(Err(error)) = group.map(|group| kill_process_group(group, Signal::KILL)) {
            tracing::debug!(%error, "the tool has ended by itself");
        }
        exited.await.with_path("wait for", self.program())?;
        Err(error)
    }

    fn program(&self) -> &Path {
        Path::new(self.command.as_std().get_program())
    }

    fn check_output(&self, output: &Output, accepted: &[i32]) -> Result<String, Error> {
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

/// Creates `target` and mounts on it, unless it is already a mount point. A `mounter` is a program that runs `mount`.
pub(crate) async fn mount(
    mounter: Option<&Path>,
    file_system: &str,
    source: impl AsRef<OsStr>,
    target: &Path,
    options: &[String],
    stop: &CancellationToken,
) -> Result<(), Error> {
    if is_mounted(target).await? {
        return Ok(());
    }
    let directory = target.to_owned();
    blocking(move || create_dir_all(&directory)).await?;
    let mut command = match mounter {
        Some(mounter) => HostCommand::new(mounter, ["mount", "-t", file_system]),
        None => HostCommand::new("mount", ["-t", file_system]),
    };
    if !options.is_empty() {
        command = command.arg("-o").arg(options.join(","));
    }
    command
        .arg("--")
        .arg(source)
        .arg(target)
        .run_until(stop, &[])
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_error_includes_the_output() {
        let failing = || {
            HostCommand::new(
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
    async fn a_timeout_kills_the_process_group() {
        let command = HostCommand::new("sh", ["-c", "sleep 600; true"]);
        let outcome = command
            .with_timeout(Duration::from_millis(100))
            .run(&[])
            .await;
        assert_eq!(
            outcome.unwrap_err().to_string(),
            "`sh` failed: it was killed after 100ms"
        );
    }

    #[tokio::test]
    async fn stopping_kills_the_process_group() {
        let stop = CancellationToken::new();

        let running = tokio::time::timeout(
            Duration::from_secs(30),
            HostCommand::new("sh", ["-c", "sleep 600; true"]).run_until(&stop, &[]),
        );
        let (result, ()) = tokio::join!(running, async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            stop.cancel();
        });
        assert!(matches!(result, Ok(Err(Error::Stopped))));
    }
}
