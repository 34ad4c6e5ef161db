//! Keeps blocking calls off the async workers.

use tracing::Span;

/// Runs `work` on tokio's blocking pool, in the caller's span. A panic in it is the caller's panic.
///
/// The pool is shared, so this is not for calls that can hang, such as those on a pod's mounts.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let span = Span::current();
    match tokio::task::spawn_blocking(move || span.in_scope(work)).await {
        Ok(output) => output,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop the caller too.
        Err(_) => std::future::pending().await,
    }
}
