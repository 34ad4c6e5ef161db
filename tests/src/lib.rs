//! Black-box tests that run against the lab.
