//! Repeats a request when the API server says when to. Every other failure goes to the caller, who has a back-off.

use std::time::Duration;

use http::{Request, Response, StatusCode, header};
use kube::client::Body;
use tower::retry::Policy;

/// All the waits of one request together. It is less than a request's time limit, so that the caller learns the cause.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(crate) struct RetryAfter {
    waited: Duration,
}

impl<B, E> Policy<Request<Body>, Response<B>, E> for RetryAfter {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        _: &mut Request<Body>,
        outcome: &mut Result<Response<B>, E>,
    ) -> Option<Self::Future> {
        let wait = asked_wait(outcome.as_ref().ok()?)?.min(LONGEST_WAIT - self.waited);
        self.waited += wait;
        (!wait.is_zero()).then(|| tokio::time::sleep(wait))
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
fn asked_wait<B>(answer: &Response<B>) -> Option<Duration> {
    let status = answer.status();
    if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
        return None;
    }
    let seconds = answer.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.parse().ok().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::{Arc, Mutex};

    use tokio::time::Instant;
    use tower::ServiceExt;

    use super::*;

    /// The second of each attempt at a server that always answers so.
    async fn attempts(status: u16, retry_after: Option<&'static str>) -> Vec<u64> {
        let (times, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let record = times.clone();
        let server = tower::service_fn(move |_: Request<Body>| {
            record.lock().unwrap().push(start.elapsed().as_secs());
            let mut answer = Response::builder().status(status);
            if let Some(seconds) = retry_after {
                answer = answer.header(header::RETRY_AFTER, seconds);
            }
            std::future::ready(Ok::<_, Infallible>(answer.body(()).unwrap()))
        });
        let client = tower::retry::Retry::new(RetryAfter::default(), server);
        let answer = client.oneshot(Request::new(Body::empty())).await.unwrap();
        assert_eq!(answer.status(), status);
        times.lock().unwrap().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_waits_as_it_is_told_but_ten_seconds_at_most() {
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
