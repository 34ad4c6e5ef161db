//! Keeps the emulated release from being ahead of the API server's.

use std::io;

use component::ClientHandle;
use component::features::Release;
use component::skew;

use crate::config::RELEASE_LIMIT_VARIABLE;

/// Starts the proxy again as an older release if it has to. The rules stay meanwhile.
pub(super) async fn keep_behind_api_server(
    release: Release,
    client: ClientHandle,
) -> io::Result<()> {
    // The oldest release is ahead of none that could be followed, which saves most nodes a request.
    if release > Release::OLDEST {
        let minor = skew::wait_for_api_server_minor(&client).await;
        let allowed = skew::allowed_release(release, minor);
        if allowed != release {
            tracing::warn!(requested = %release, "the API server's release has the proxy start again as {allowed}");
            return Err(skew::start_again(&[(
                RELEASE_LIMIT_VARIABLE,
                allowed.to_string(),
            )]));
        }
    }
    Ok(())
}
