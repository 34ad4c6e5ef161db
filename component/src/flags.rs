//! Command lines as Go's flag libraries accept them.

use std::ffi::OsString;

use clap::{Arg, ArgMatches, Command, value_parser};
use clap_complete::Shell;

/// The process's arguments, each passed through [`normalize`].
pub fn arguments() -> Vec<OsString> {
    std::env::args_os()
        .map(|argument| {
            argument
                .to_str()
                .map_or(argument.clone(), |text| normalize(text).into())
        })
        .collect()
}

/// Replaces underscores in a flag's name with hyphens, as upstream's `WordSepNormalizeFunc` does.
pub fn normalize(argument: &str) -> String {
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

pub fn print_completions(mut command: Command, matches: &ArgMatches) {
    let name = command.get_name().to_owned();
    let shell = matches.get_one("shell").copied().unwrap_or(Shell::Bash);
    clap_complete::generate(shell, &mut command, name, &mut std::io::stdout());
}

/// Takes every spelling that Go's `strconv.ParseBool` does.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
        _ => None,
    }
}

/// The items of a comma-separated list, which may be empty.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn underscores_are_replaced_in_the_name_but_not_the_value() {
        assert_eq!(normalize("--root_dir=/a_b"), "--root-dir=/a_b");
        assert_eq!(normalize("/a_b"), "/a_b");
    }
}
