//! Checks that upstream's daemons are meant to fail.

use std::any::Any;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::lab::{self, Daemon};
use crate::wait::EXPECTS_FAILURE;

/// Marks the part of a test in which our kubelet differs. On upstream's it must fail: see [`must_fail`].
#[track_caller]
pub fn upstream_kubelet_fails(reason: &str, check: impl FnOnce()) {
    match lab::kubelet() {
        Daemon::Ours => check(),
        Daemon::Upstream => must_fail(reason, check),
    }
}

/// As [`upstream_kubelet_fails`], for what upstream has only from this release on, such as `1.36`.
#[track_caller]
pub fn upstream_kubelet_fails_before(release: &str, reason: &str, check: impl FnOnce()) {
    if lab::env_value("MINOR_VERSION") < release {
        upstream_kubelet_fails(reason, check);
    } else {
        check();
    }
}

/// As [`upstream_kubelet_fails`], for the proxy.
#[track_caller]
pub fn upstream_proxy_fails(reason: &str, check: impl FnOnce()) {
    match lab::proxy() {
        Daemon::Ours => check(),
        Daemon::Upstream => must_fail(reason, check),
    }
}

/// Panics unless an assertion of the check fails, or one of its waits times out. Any other panic is passed on.
///
/// A failed assertion is recognised by the prefix of its panic message. `assert!` with a custom message lacks that
/// prefix, so use [`assert_that`] instead.
#[track_caller]
pub fn must_fail(reason: &str, check: impl FnOnce()) {
    let before = EXPECTS_FAILURE.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(check));
    EXPECTS_FAILURE.set(before);
    match outcome {
        Ok(()) => panic!("the check passed, but is meant to fail: {reason}"),
        Err(panic) if is_assertion(&*panic) => println!("failed as it is meant to: {reason}"),
        Err(panic) => {
            println!("the check is meant to fail by an assertion, and broke instead: {reason}");
            resume_unwind(panic)
        }
    }
}

/// As `assert!` with a message, in a form that [`must_fail`] counts.
#[track_caller]
pub fn assert_that(holds: bool, detail: impl Display) {
    assert!(holds, "assertion failed: {detail}");
}

fn is_assertion(panic: &(dyn Any + Send)) -> bool {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let literal = panic.downcast_ref::<&str>().copied();
    formatted
        .or(literal)
        .is_some_and(|message| message.starts_with("assertion "))
}
