//! `$(VAR)` references in commands, variables and sub-paths.

/// Limits the result, because variables that refer to each other can grow exponentially. The kernel would not pass a
/// longer string to a process anyway.
pub(crate) const MAX_EXPANSION_BYTES: usize = 2 << 20;

/// Replaces each `$(NAME)` that `lookup` knows, and `$$` by `$`. Other text is unchanged.
/// Expansion stops once the result is longer than [`MAX_EXPANSION_BYTES`].
pub(crate) fn expand<'a>(text: &str, lookup: impl Fn(&str) -> Option<&'a str>) -> String {
    let mut expanded = String::with_capacity(text.len());
    let last_close = text.rfind(')');
    let mut rest = text;
    while expanded.len() <= MAX_EXPANSION_BYTES
        && let Some((before, after)) = rest.split_once('$')
    {
        expanded.push_str(before);
        // Checked first, so that many unclosed `$(` do not each search the rest of the text.
        let has_closing_parenthesis =
            last_close.is_some_and(|close| close >= text.len() - after.len());
        if let Some((name, tail)) = after
            .strip_prefix('(')
            .filter(|_| has_closing_parenthesis)
            .and_then(|open| open.split_once(')'))
        {
            match lookup(name) {
                Some(value) => expanded.push_str(value),
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = tail;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn doubling_each_dollar_protects_any_text(text in "[$()aé]{0,24}") {
            prop_assert_eq!(expand(&text.replace('$', "$$"), |_| Some("value")), &*text);
            prop_assert!(expand(&text, |_| None).len() <= text.len());
        }
    }

    #[test]
    fn expands_as_upstream_does() {
        let cases = [
            ("$(A)-$(A)", "1-1"),
            ("$(B)", "$(A)"),
            ("$(UNKNOWN)", "$(UNKNOWN)"),
            ("$$(A)", "$(A)"),
            ("$$$(A)", "$1"),
            ("$A $", "$A $"),
            ("$(A $$", "$(A $"),
            ("$()", "$()"),
        ];
        let lookup = |name: &str| {
            [("A", "1"), ("B", "$(A)")]
                .into_iter()
                .find(|(key, _)| *key == name)
                .map(|(_, v)| v)
        };
        for (text, expected) in cases {
            assert_eq!(expand(text, lookup), expected, "{text}");
        }
    }

    #[test]
    fn growth_is_bounded() {
        let value = "x".repeat(1 << 20);
        assert!(expand(&"$(A)".repeat(10_000), |_| Some(&value)).len() < 2 * MAX_EXPANSION_BYTES);
    }
}
