//! Unix sockets that only root can open.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

/// Replaces any socket that an earlier daemon left at the path.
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

/// Gives each client a task of its own, for ever.
pub async fn serve<F>(listener: UnixListener, converse: impl Fn(UnixStream) -> F)
where
    F: Future<Output: Send> + Send + 'static,
{
    let mut clients = JoinSet::new();
    loop {
        let client = accept(&listener).await;
        while clients.try_join_next().is_some() {}
        clients.spawn(converse(client));
    }
}

/// Waits out a lack of descriptors.
async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((client, _)) => return client,
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}
