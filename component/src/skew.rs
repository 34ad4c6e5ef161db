//! Keeps a daemon's release from being ahead of the API server's.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use crate::api::with_request_timeout;
use crate::features::{Release, minor_version};
use crate::{Backoff, Causes, ClientHandle};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// The minor version that the API server has or emulates.
pub async fn api_server_minor(client: &kube::Client) -> kube::Result<Option<u32>> {
    let info = with_request_timeout(client.apiserver_version()).await?;
    let emulated = info.emulation_minor.and_then(|minor| minor.parse().ok());
    Ok(emulated.or_else(|| minor_version(&info.git_version)))
}

/// Asks until the API server answers.
pub async fn wait_for_api_server_minor(connection: &ClientHandle) -> u32 {
    let mut backoff = RETRY_BACKOFF;
    loop {
        match api_server_minor(&connection.client().await).await {
            // A version that cannot be read holds nothing back.
            Ok(minor) => return minor.unwrap_or(u32::MAX),
            Err(error) => {
                tracing::debug!(error = %Causes(&error), "cannot get the API server's version")
            }
        }
        backoff.wait().await;
    }
}

/// The newest release that is ahead of neither. For an API server that is older than all, it is the oldest.
pub fn allowed_release(requested: Release, api_server_minor: u32) -> Release {
    let mut newest_first = Release::ALL.into_iter().rev();
    let allowed =
        newest_first.find(|known| *known <= requested && known.minor() <= api_server_minor);
    allowed.unwrap_or(Release::OLDEST)
}

/// Runs the same command line in this process, with these variables added. It returns only if that fails.
///
/// The release decides defaults all over a daemon, so a change takes a new start. systemd sees none.
pub fn start_again(variables: &[(&str, String)]) -> io::Error {
    let mut arguments = env::args_os();
    let mut command = Command::new(arguments.next().unwrap_or_default());
    command.args(arguments).envs(variables.iter().cloned());
    command.exec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_is_the_older_of_the_two() {
        let allowed =
            [33, 34, 35, 36, 40].map(|minor| allowed_release(Release::V1_36, minor).minor());
        assert_eq!(allowed, [34, 34, 35, 36, 36]);
    }
}
