//! Constant requests to a test server.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use jiff::Timestamp;

use crate::{Node, eventually, http_get};

/// Runs `disturbance` while a client on the node keeps sending requests, and returns those that failed.
#[track_caller]
pub fn failures_during(
    client: &Node,
    address: SocketAddr,
    disturbance: impl FnOnce(),
) -> Vec<String> {
    client.in_netns(|| {
        eventually("an answer before the disturbance", || {
            http_get(address, "/").is_ok()
        })
    });
    client.clear_syn_sent_conntrack(address);
    let done = AtomicBool::new(false);
    let send_requests = || {
        let mut count = 0;
        let mut failures = Vec::new();
        while count == 0 || !done.load(Ordering::Relaxed) {
            failures.extend(
                http_get(address, "/")
                    .err()
                    .map(|error| format!("{}: {error}", Timestamp::now())),
            );
            count += 1;
            thread::sleep(Duration::from_millis(50));
        }
        println!("{count} requests, {} failed", failures.len());
        failures
    };
    thread::scope(|scope| {
        let asking = scope.spawn(|| client.in_netns(send_requests));
        let outcome = catch_unwind(AssertUnwindSafe(disturbance));
        done.store(true, Ordering::Relaxed);
        outcome
            .and_then(|()| asking.join())
            .unwrap_or_else(|panic| resume_unwind(panic))
    })
}
