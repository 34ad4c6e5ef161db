//! Parses the files that `fileKeyRef` takes variables from.

use std::collections::HashMap;

use component::features::Release;

/// It never quotes the file, which may hold secrets.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("line {line} {problem}")]
pub(crate) struct SyntaxError {
    line: usize,
    problem: &'static str,
}

/// Upstream reads only as far as the key that it wants. So the first definition wins, and a syntax error concerns only
/// the keys that are not defined before it.
pub(crate) struct EnvFile {
    values: HashMap<Vec<u8>, Vec<u8>>,
    error: Option<SyntaxError>,
}

type Definition = (Vec<u8>, Vec<u8>);

impl EnvFile {
    pub(crate) fn parse(content: &[u8], release: Release) -> Self {
        let mut lines = content
            .split_inclusive(|byte| *byte == b'\n')
            .map(|line| {
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                line.strip_suffix(b"\r").unwrap_or(line)
            })
            .zip(1..);
        let mut values = HashMap::new();
        let mut error = None;
        while let Some((first, line)) = lines.find(|(text, _)| !is_blank_or_comment(text)) {
            let following = lines.by_ref().map(|(text, _)| text);
            let definition = if release == Release::V1_34 {
                unquoted_definition(first, following)
            } else {
                quoted_definition(first, following)
            };
            match definition {
                Ok((key, value)) => {
                    values.entry(key).or_insert(value);
                }
                Err(problem) => {
                    error = Some(SyntaxError { line, problem });
                    break;
                }
            }
        }
        Self { values, error }
    }

    /// As upstream, an empty value is the same as none.
    pub(super) fn get(&self, key: &str) -> Result<Option<&[u8]>, SyntaxError> {
        match self.values.get(key.as_bytes()) {
            Some(value) => Ok(Some(&value[..]).filter(|value| !value.is_empty())),
            None => self.error.map_or(Ok(None), Err),
        }
    }
}

/// The syntax from 1.35: `KEY='value'`, where the value is literal and may span lines.
fn quoted_definition<'a>(
    first: &'a [u8],
    mut following: impl Iterator<Item = &'a [u8]>,
) -> Result<Definition, &'static str> {
    let (key, rest) = split_at_byte(trim_start(first), b'=').ok_or("has no '='")?;
    if key.last().is_none_or(is_blank) {
        return Err("needs a name directly before its '='");
    }
    // As in a shell, a space after the `=` ends the value.
    if rest.first().is_some_and(is_blank) {
        return Ok((key.to_vec(), Vec::new()));
    }
    let mut rest = rest
        .strip_prefix(b"'")
        .ok_or("has a value that is not in single quotes")?;
    let mut value = Vec::new();
    loop {
        if let Some((end, after)) = split_at_byte(rest, b'\'') {
            if !is_blank_or_comment(after) {
                return Err("has a value with text after its closing quote");
            }
            value.extend(end);
            return Ok((key.to_vec(), value));
        }
        value.extend(rest);
        value.push(b'\n');
        rest = following.next().ok_or("has a quote that is never closed")?;
    }
}

/// The syntax of 1.34: `KEY = value`, where a backslash at the end joins the next line with a space.
fn unquoted_definition<'a>(
    first: &'a [u8],
    mut following: impl Iterator<Item = &'a [u8]>,
) -> Result<Definition, &'static str> {
    let mut joined = Vec::new();
    let mut line = first.trim_ascii();
    while let Some(continued) = line.strip_suffix(b"\\") {
        joined.extend(continued.trim_ascii_end());
        joined.push(b' ');
        let next = following.next().filter(|next| !is_blank_or_comment(next));
        line = next
            .ok_or("is not continued after a backslash")?
            .trim_ascii();
    }
    joined.extend(line);
    let (key, value) = split_at_byte(&joined, b'=').ok_or("has no '='")?;
    match key.trim_ascii() {
        [] => Err("has no name before its '='"),
        key => Ok((key.to_vec(), value.trim_ascii().to_vec())),
    }
}

fn split_at_byte(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = text.iter().position(|byte| *byte == separator)?;
    Some((&text[..index], &text[index + 1..]))
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim_start(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| is_blank(byte)).count()..]
}

fn is_blank_or_comment(text: &[u8]) -> bool {
    matches!(trim_start(text).first(), None | Some(b'#'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The value of `A`, or the line of the error.
    fn value(content: &str, release: Release) -> Result<Option<String>, usize> {
        let file = EnvFile::parse(content.as_bytes(), release);
        let value = file.get("A").map_err(|error| error.line)?;
        Ok(value.map(|value| String::from_utf8(value.to_vec()).unwrap()))
    }

    #[test]
    fn from_1_35_a_value_is_literal_between_single_quotes() {
        for (content, expected) in [
            (
                "# x\n\n\tA='a \\n $B # c' # d\r\n",
                Ok(Some("a \\n $B # c")),
            ),
            ("A='one\r\n\n # two\n'", Ok(Some("one\n\n # two\n"))),
            (
                "B='\nA=inner\n'\nA='first'\nA='second'\nbroken",
                Ok(Some("first")),
            ),
            ("B= unquoted\nA='a'", Ok(Some("a"))),
            ("A= 'a'\nA='b'", Ok(None)),
            ("A=''", Ok(None)),
            ("export A='a'", Ok(None)),
            ("B='\n'\nbroken\nA='a'", Err(3)),
            ("A=a", Err(1)),
            ("A=", Err(1)),
            ("A=\"a\"", Err(1)),
            ("A ='a'", Err(1)),
            ("='a'", Err(1)),
            ("A='a'b", Err(1)),
            ("\nA='a\n", Err(2)),
        ] {
            let expected = expected.map(|value| value.map(String::from));
            assert_eq!(value(content, Release::V1_35), expected, "{content:?}");
        }
    }

    #[test]
    fn in_1_34_a_value_is_the_rest_of_its_line() {
        for (content, expected) in [
            ("# x\n\n A = a=b # c \r\nA=second", Ok(Some("a=b # c"))),
            ("A='a'", Ok(Some("'a'"))),
            (
                "A=one \\\n  two\\ \nthree\nbroken",
                Ok(Some("one two three")),
            ),
            ("A=", Ok(None)),
            ("B=b\nbroken\nA=a", Err(2)),
            (" =a", Err(1)),
            ("A=a\\\n\nb", Err(1)),
            ("A=a\\\n# b", Err(1)),
            ("A=a\\\n", Err(1)),
        ] {
            let expected = expected.map(|value| value.map(String::from));
            assert_eq!(value(content, Release::V1_34), expected, "{content:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn quotes_protect_any_text_from_what_follows(text in "[A=#\\\\ \né]{1,16}", rest in "[A='#\\\\ \r\n]{0,24}") {
            let content = format!("A='{text}'\n{rest}");
            prop_assert_eq!(value(&content, Release::V1_35), Ok(Some(text)));
        }
    }
}
