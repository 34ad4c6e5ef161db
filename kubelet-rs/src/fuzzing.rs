//! What must hold of our parsers for any input. Each function panics if it does not.

use component::GoDuration;

use crate::quantity;
use crate::spec::expand::{LONGEST_EXPANSION, expand};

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
    let again = duration.to_string().parse::<GoDuration>();
    // The sum is a float, which is exact to the nanosecond for a hundred days.
    assert!(again.is_ok_and(|again| again == duration) || duration.0.as_secs() > 100 * 24 * 3600);
}

pub fn expansion(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    assert_eq!(expand(&text.replace('$', "$$"), |_| Some("value")), text);
    assert!(expand(&text, |_| None).len() <= text.len());
    assert!(expand(&text, |_| Some(&text)).len() <= LONGEST_EXPANSION + 3 * text.len());
}
