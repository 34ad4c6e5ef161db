//! The one fuzz target. `make fuzz` runs it for each parser.
#![no_main]

use std::sync::LazyLock;

use parsers::{FuzzTarget, PARSERS};

static TARGET: LazyLock<FuzzTarget> = LazyLock::new(|| {
    let wanted = std::env::var("PARSER").unwrap_or_default();
    PARSERS
        .into_iter()
        .find(|(name, _)| *name == wanted)
        .expect("PARSER to name a directory of fuzz/inputs")
        .1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
