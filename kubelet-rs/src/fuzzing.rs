//! Entry points for fuzzing. Each checks properties of a parser that must hold for any input, and panics otherwise.

use std::time::Duration;

use component::GoDuration;

use crate::quantity;
use crate::spec::expand::{MAX_EXPANSION_BYTES, expand};

/// Parsing adds up a duration's parts as a float, which is exact to the nanosecond up to a hundred days.
const MAX_EXACT_DURATION: Duration = Duration::from_hours(100 * 24);

pub fn log_lines(input: &[u8]) {
    crate::runtime::logs::fuzzing::check(input);
}

pub fn cgroup_files(input: &[u8]) {
    crate::stats::fuzzing::check(input);
}

pub fn checkpoints(input: &[u8]) {
    crate::devices::fuzzing::check(input);
}

pub fn quantities(input: &[u8]) {
    let Ok(number) = quantity::parse(&String::from_utf8_lossy(input)) else {
        return;
    };
    for resource in ["cpu", "memory", "pods"] {
        assert_eq!(
            quantity::amount(resource, &quantity::from_amount(resource, number)),
            number
        );
    }
}

pub fn durations(input: &[u8]) {
    let Ok(duration) = String::from_utf8_lossy(input).parse::<GoDuration>() else {
        return;
    };
    let reparsed = duration.to_string().parse::<GoDuration>();
    let is_unchanged = reparsed.is_ok_and(|reparsed| reparsed == duration);
    assert!(is_unchanged || duration.0.as_secs() > MAX_EXACT_DURATION.as_secs());
}

pub fn expansion(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert_eq!(expand(&text.replace('$', "$$"), |_| Some("value")), text);
    assert!(expand(&text, |_| None).len() <= text.len());
    assert!(expand(&text, |_| Some(&text)).len() <= MAX_EXPANSION_BYTES + 3 * text.len());
}
