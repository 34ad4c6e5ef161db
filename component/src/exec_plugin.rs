//! Limits a kubeconfig's exec credential plugin. kube gives it no timeout, and runs it once for each waiting request.

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::Request;
use kube::client::Body;
use kube::config::ExecConfig;
use tokio::sync::Mutex;
use tower::{BoxError, Service, ServiceExt};

/// Makes `timeout` kill the plugin after 60 seconds.
const TIMEOUT_ARGUMENTS: [&str; 3] = ["-s", "KILL", "60"];

/// Wraps the plugin in the `timeout` program.
pub(crate) fn add_timeout(plugin: &mut ExecConfig) {
    // `timeout` is looked up here, because the kubeconfig may give the plugin another `PATH`.
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut candidates =
        std::env::split_paths(&search_path).map(|directory| directory.join("timeout"));
    let timeout = candidates
        .find(|path| path.exists())
        .unwrap_or(PathBuf::from("timeout"));
    if let Some(program) = plugin.command.replace(timeout.display().to_string()) {
        let arguments = TIMEOUT_ARGUMENTS
            .map(str::to_owned)
            .into_iter()
            .chain([program]);
        plugin.args.get_or_insert_default().splice(..0, arguments);
    }
}

type AuthorizeFuture = BoxFuture<'static, Result<Request<Body>, BoxError>>;

/// Adds credentials to one request at a time. A renewal finishes even if its request is cancelled, so a slow
/// plugin still gives the next request a token, and only one instance of it runs.
pub(crate) fn one_at_a_time<S>(authorizer: S) -> impl Fn(Request<Body>) -> AuthorizeFuture + Clone
where
    S: Service<Request<Body>, Response = Request<Body>, Error = BoxError, Future: Send>
        + Send
        + 'static,
{
    let authorizer = Arc::new(Mutex::new(authorizer));
    move |request| {
        let authorizer = authorizer.clone();
        let authorize = async move {
            let mut authorizer = authorizer.lock_owned().await;
            tokio::spawn(async move { authorizer.ready().await?.call(request).await }).await?
        };
        authorize.boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_renewal_finishes_after_its_request_is_cancelled_and_runs_once() {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        static FINISHED: AtomicUsize = AtomicUsize::new(0);
        let authorize = one_at_a_time(tower::service_fn(async |request| {
            STARTED.fetch_add(1, Relaxed);
            sleep(Duration::from_secs(40)).await;
            FINISHED.fetch_add(1, Relaxed);
            Ok(request)
        }));
        for _ in 0..2 {
            let request = authorize(Request::new(Body::empty()));
            assert!(timeout(Duration::from_secs(15), request).await.is_err());
        }
        sleep(Duration::from_secs(15)).await;
        assert_eq!([STARTED.load(Relaxed), FINISHED.load(Relaxed)], [1, 1]);
    }

    #[test]
    fn the_plugin_and_its_arguments_follow_those_of_timeout() {
        let mut plugin: ExecConfig =
            serde_json::from_str(r#"{"command": "login", "args": ["-q"]}"#).unwrap();
        add_timeout(&mut plugin);
        let command = plugin.command.unwrap();
        assert!(command.starts_with('/') && command.ends_with("/timeout"));
        assert_eq!(plugin.args.unwrap(), ["-s", "KILL", "60", "login", "-q"]);
    }
}
