//! Only a check's own failure counts as the one that was expected.

use std::time::Duration;

use blackbox::{
    ObjectExt, assert_that, default_timeout, holds_for, must_fail, pod_manifest, within,
};

use crate::commands::sh;

#[test]
fn failed_assertions_and_timeouts_count() {
    let word = sh("cat").ok();
    must_fail("assert", || assert!(word.is_empty()));
    must_fail("assert_eq", || assert_eq!(word, "needle", "with a message"));
    must_fail("assert_that", || assert_that(word.is_empty(), &word));
    must_fail("within", || within(Duration::ZERO, "never", || false));
    must_fail("holds_for", || holds_for(Duration::ZERO, "never", || false));
}

#[test]
#[should_panic(expected = "passed, but is meant to fail: a reason")]
fn a_check_that_passes_fails_the_test() {
    must_fail("a reason", || ());
}

#[test]
#[should_panic(expected = "no such thing")]
fn a_failed_command_does_not_count() {
    must_fail("a reason", || {
        assert_eq!(sh("echo no such thing; false").ok(), "");
    });
}

#[test]
#[should_panic(expected = "has no container")]
fn a_misspelt_name_does_not_count() {
    must_fail("a reason", || {
        assert!(pod_manifest("web", "").is_running("mian"));
    });
}

#[test]
#[should_panic(expected = "a number")]
fn a_failed_expect_does_not_count() {
    must_fail("a reason", || {
        assert_eq!(sh("cat").ok().parse::<u8>().expect("a number"), 1);
    });
}

#[test]
fn only_the_check_itself_has_a_shorter_timeout() {
    let before = default_timeout();
    must_fail("less patience", || assert_eq!(default_timeout(), before));
    assert_eq!(default_timeout(), before);
}
