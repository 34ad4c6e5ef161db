//! The harness itself: a check that is wrong must not pass. These tests need no lab.

mod commands;
mod differences;
mod expected_failures;
mod object_ext;
mod waits;
