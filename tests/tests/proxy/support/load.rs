//! Constant requests, of which none may fail.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use blackbox::Node;
use jiff::Timestamp;

use super::{Client, read_greeting};

const REQUEST_INTERVAL: Duration = Duration::from_millis(20);

/// Runs `disturbance` while each client keeps opening connections through `node`, and holds one open throughout.
#[track_caller]
pub fn under_load(node: &Node, routes: &[(&Client, SocketAddr)], disturbance: impl FnOnce()) {
    routes
        .iter()
        .for_each(|(_, address)| node.clear_syn_sent_conntrack(*address));
    let done = AtomicBool::new(false);
    let send_requests = |client: &Client, address| {
        let mut long_lived = client
            .connect(address)
            .expect("a connection before the disturbance");
        read_greeting(&long_lived).expect("an answer before the disturbance");
        let mut count = 0;
        let mut failures = Vec::new();
        while !done.load(Ordering::Relaxed) {
            let echo = long_lived
                .write_all(b"?")
                .and_then(|()| long_lived.read_exact(&mut [0]));
            let errors = [
                ("new", client.request(address).err()),
                ("lasting", echo.err()),
            ];
            failures.extend(errors.iter().filter_map(|(kind, error)| {
                Some(format!(
                    "{}: {kind} connection of {client:?} to {address}: {}",
                    Timestamp::now(),
                    error.as_ref()?
                ))
            }));
            count += 1;
            thread::sleep(REQUEST_INTERVAL);
        }
        assert_eq!(long_lived.peer_addr().ok(), Some(address), "{failures:#?}");
        (count, failures)
    };
    let (counts, failures): (Vec<u32>, Vec<_>) = thread::scope(|scope| {
        let clients: Vec<_> = routes
            .iter()
            .map(|(client, address)| scope.spawn(|| send_requests(client, *address)))
            .collect();
        let outcome = catch_unwind(AssertUnwindSafe(disturbance));
        done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        clients
            .into_iter()
            .map(|client| client.join().expect("a client that ran to the end"))
            .unzip()
    });
    let failures = failures.concat();
    println!(
        "{} requests, {} failed",
        counts.iter().sum::<u32>(),
        failures.len()
    );
    assert!(
        counts.iter().all(|count| *count > 0),
        "a client made no request"
    );
    assert!(
        failures.is_empty(),
        "{:#?}",
        &failures[..failures.len().min(10)]
    );
}
