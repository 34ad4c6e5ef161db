//! Resource quantities such as `250m`, `64Mi` and `1e6`.

use std::collections::BTreeMap;

pub(crate) use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub(crate) type ResourceList = BTreeMap<String, Quantity>;

pub(crate) const MILLICORES_PER_CORE: i64 = 1000;

/// Each is 1024 times the one before.
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Each is 1000 times the one before.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// Positions in [`DECIMAL_SUFFIXES`].
const MILLI_INDEX: usize = 2;
const UNIT_INDEX: usize = 3;

/// The power of ten that turns whole units into thousandths.
const MILLI_SCALE: i32 = 3;

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a quantity such as 250m or 64Mi")]
pub(crate) struct InvalidQuantity(String);

/// Parses to whole units. Like Kubernetes, it rounds away from zero and saturates.
pub(crate) fn parse(text: &str) -> Result<i64, InvalidQuantity> {
    parse_scaled(text, 0).ok_or_else(|| InvalidQuantity(text.to_owned()))
}

/// A resource in the unit that it is counted in: millicores for `cpu`, else whole units. Quantities in pods are
/// validated before they get here, so a malformed one counts as zero.
pub(crate) fn amount(resource: &str, quantity: &Quantity) -> i64 {
    let scale = if resource == "cpu" { MILLI_SCALE } else { 0 };
    parse_scaled(&quantity.0, scale).unwrap_or(0)
}

/// Any resource in thousandths of its unit. That is exact for what the API server stores, such as `1.1Gi` of memory.
pub(crate) fn thousandths(quantity: &Quantity) -> i64 {
    parse_scaled(&quantity.0, MILLI_SCALE).unwrap_or(0)
}

/// The canonical form of [`thousandths`].
pub(crate) fn from_thousandths(resource: &str, thousandths: i64) -> Quantity {
    if resource == "cpu" || thousandths % 1000 != 0 {
        from_amount("cpu", thousandths)
    } else {
        from_amount(resource, thousandths / 1000)
    }
}

pub(crate) fn amount_in_list(list: Option<&ResourceList>, resource: &str) -> Option<i64> {
    Some(amount(resource, list?.get(resource)?))
}

/// The canonical form of an [`amount`].
pub(crate) fn from_amount(resource: &str, amount: i64) -> Quantity {
    let is_bytes =
        matches!(resource, "memory" | "ephemeral-storage") || resource.starts_with("hugepages-");
    Quantity(match resource {
        "cpu" => with_largest_suffix(amount, 1000, &DECIMAL_SUFFIXES[MILLI_INDEX..]),
        _ if is_bytes && amount % 1024 == 0 => with_largest_suffix(amount, 1024, &BINARY_SUFFIXES),
        _ => with_largest_suffix(amount, 1000, &DECIMAL_SUFFIXES[UNIT_INDEX..]),
    })
}

fn with_largest_suffix(mut number: i64, base: i64, suffixes: &[&str]) -> String {
    if number == 0 {
        return "0".to_owned();
    }
    let mut step = 0;
    while number % base == 0 && step + 1 < suffixes.len() {
        number /= base;
        step += 1;
    }
    format!("{number}{}", suffixes[step])
}

/// The value of `text` times ten to the power of `scale`.
fn parse_scaled(text: &str, scale: i32) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (number, suffix) = unsigned.split_at(
        unsigned
            .find(|c: char| c.is_alphabetic())
            .unwrap_or(unsigned.len()),
    );
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    if !digits.bytes().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let (factor, exponent) = suffix_value(suffix)?;
    let exponent = exponent
        .saturating_add(scale)
        .saturating_sub(i32::try_from(fraction.len()).ok()?);
    let mantissa = digits.parse::<u128>().ok()?.saturating_mul(factor);
    let power = 10u128.saturating_pow(exponent.unsigned_abs());
    let magnitude = if exponent >= 0 {
        mantissa.saturating_mul(power)
    } else {
        mantissa.div_ceil(power)
    };
    let magnitude = i64::try_from(magnitude).unwrap_or(i64::MAX);
    Some(if text.starts_with('-') {
        -magnitude
    } else {
        magnitude
    })
}

/// The value of a suffix, as a binary factor and a decimal exponent.
fn suffix_value(suffix: &str) -> Option<(u128, i32)> {
    if let Some(step) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        Some((1 << (10 * step), 0))
    } else if let Some(step) = DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        Some((1, 3 * (step as i32 - UNIT_INDEX as i32)))
    } else {
        Some((1, suffix.strip_prefix(['e', 'E'])?.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parses_every_notation() {
        let cases = [
            ("1", 1),
            ("1.5Ki", 1536),
            ("1G", 1_000_000_000),
            ("12e2", 1200),
            ("100m", 1),
            ("-.5k", -500),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(text).unwrap(), expected, "{text}");
        }
        assert_eq!(parse_scaled("0.25", 3).unwrap(), 250);
        assert_eq!(parse_scaled("1n", 3).unwrap(), 1);
        assert_eq!(parse("9e999").unwrap(), i64::MAX);
    }

    #[test]
    fn refuses_malformed_quantities() {
        for text in ["", "Mi", "1MB", "1.2.3", "++1", "1 Gi", "1e"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn prints_canonically() {
        let cases = [
            ("cpu", 2000, "2"),
            ("cpu", 250, "250m"),
            ("memory", 64 << 20, "64Mi"),
            ("pods", 110, "110"),
        ];
        for (resource, amount, expected) in cases {
            assert_eq!(from_amount(resource, amount).0, expected);
        }
    }

    proptest! {
        #[test]
        fn printing_and_parsing_agree(number in 0..i64::MAX, shift in 0..50, resource in "cpu|memory|pods") {
            let number = number >> shift << shift;
            prop_assert_eq!(amount(&resource, &from_amount(&resource, number)), number);
        }

        #[test]
        fn parsing_never_panics(text in "[-+0-9.eEKiMm]{0,50}") {
            prop_assert_eq!(parse(&text).is_ok(), parse_scaled(&text, 3).is_some());
        }
    }
}
