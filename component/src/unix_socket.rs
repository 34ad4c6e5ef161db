//! Unix sockets that only root can open.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

const ACCEPT_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Replaces any socket that an earlier daemon left at the path. Blocks.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o750)
        .create(path.parent().unwrap_or(path))?;
    fs::remove_file(path).ok();
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Handles each client in a task of its own. Never returns.
pub async fn serve<F>(listener: UnixListener, handle: impl Fn(UnixStream) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    let mut clients = JoinSet::new();
    loop {
        let client = accept(&listener).await;
        while clients.try_join_next().is_some() {}
        clients.spawn(handle(client));
    }
}

/// Retries after an error, such as running out of file descriptors.
async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((client, _)) => return client,
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}
