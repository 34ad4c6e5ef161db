//! Retries a request whose response has a `Retry-After` header. Other failures go to the caller, which has its own back-off.

use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use kube::client::Body;
use tower::retry::Policy;

/// For all retries of one request. It is below the request timeout, so that the caller sees the server's error.
const MAX_TOTAL_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(crate) struct RetryAfter {
    total_delay: Duration,
}

impl<B, E> Policy<Request<Body>, Response<B>, E> for RetryAfter {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        _: &mut Request<Body>,
        result: &mut Result<Response<B>, E>,
    ) -> Option<Self::Future> {
        let delay = requested_delay(result.as_ref().ok()?)?.min(MAX_TOTAL_DELAY - self.total_delay);
        self.total_delay += delay;
        (!delay.is_zero()).then(|| tokio::time::sleep(delay))
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        let mut copy = Request::new(request.body().try_clone()?);
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.headers_mut() = request.headers().clone();
        Some(copy)
    }
}

/// As client-go's `checkWait`.
fn requested_delay<B>(response: &Response<B>) -> Option<Duration> {
    let status = response.status();
    if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
        return None;
    }
    let seconds = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::{Arc, Mutex};

    use tokio::time::Instant;
    use tower::ServiceExt;

    use super::*;

    /// The time in seconds of each attempt, against a server that always gives this response.
    async fn attempts(status: u16, retry_after: Option<&'static str>) -> Vec<u64> {
        let times = Arc::new(Mutex::new(Vec::new()));
        let start = Instant::now();
        let record = times.clone();
        let server = tower::service_fn(move |_: Request<Body>| {
            record.lock().unwrap().push(start.elapsed().as_secs());
            let mut response = Response::builder().status(status);
            if let Some(seconds) = retry_after {
                response = response.header(header::RETRY_AFTER, seconds);
            }
            std::future::ready(Ok::<_, Infallible>(response.body(()).unwrap()))
        });
        let client = tower::retry::Retry::new(RetryAfter::default(), server);
        let response = client.oneshot(Request::new(Body::empty())).await.unwrap();
        assert_eq!(response.status(), status);
        times.lock().unwrap().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_is_honoured_for_ten_seconds_at_most() {
        assert_eq!(attempts(429, Some("4")).await, [0, 4, 8, 10]);
        assert_eq!(attempts(503, Some("3600")).await, [0, 10]);
    }

    #[tokio::test(start_paused = true)]
    async fn any_other_failure_goes_to_the_caller_at_once() {
        assert_eq!(attempts(503, None).await, [0]);
        assert_eq!(attempts(429, Some("0")).await, [0]);
        assert_eq!(attempts(404, Some("1")).await, [0]);
    }
}
