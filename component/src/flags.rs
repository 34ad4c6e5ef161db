//! Command lines as Go's flag libraries accept them.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;

/// The process's arguments, with the underscores that Go allows in a flag's name turned into hyphens.
pub fn arguments() -> Vec<OsString> {
    std::env::args_os()
        .map(|argument| {
            argument
                .to_str()
                .map_or(argument.clone(), |text| hyphenate(text).into())
        })
        .collect()
}

/// One argument of those.
pub fn hyphenate(argument: &str) -> String {
    if !argument.starts_with("--") {
        return argument.to_owned();
    }
    let (name, value) = argument.split_at(argument.find('=').unwrap_or(argument.len()));
    name.replace('_', "-") + value
}

pub fn completions_command() -> Command {
    let shell = Arg::new("shell")
        .required(true)
        .value_parser(value_parser!(Shell));
    Command::new("completions")
        .about("Print a shell's completions")
        .arg(shell)
}

pub fn print_completions(mut program: Command, given: &ArgMatches) {
    let (name, shell) = (
        program.get_name().to_owned(),
        given.get_one("shell").copied().unwrap_or(Shell::Bash),
    );
    clap_complete::generate(shell, &mut program, name, &mut std::io::stdout());
}

/// A boolean in any of Go's spellings.
pub fn boolean(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

/// The items of a comma-separated list, which may be empty.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// The pairs of a list such as `a=1,b=2`.
pub fn pairs(text: &str, separator: char) -> Result<Vec<(&str, &str)>, String> {
    let split = |item| match str::split_once(item, separator) {
        Some((key, value)) => Ok((key.trim(), value.trim())),
        None => Err(format!("{item:?} is not of the form key{separator}value")),
    };
    list(text).map(split).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flags_name_loses_its_underscores() {
        assert_eq!(hyphenate("--root_dir=/a_b"), "--root-dir=/a_b");
        assert_eq!(hyphenate("/a_b"), "/a_b");
    }

    #[test]
    fn pairs_may_be_empty_but_not_malformed() {
        assert_eq!(pairs("", '=').unwrap(), []);
        assert_eq!(pairs("a=1, b=,", '=').unwrap(), [("a", "1"), ("b", "")]);
        assert!(pairs("a", '=').unwrap_err().contains("key=value"));
    }
}
