//! Makes clap's arguments from a table.

use clap::{Arg, ArgAction};

use super::table::{Setting, Support, Table, TypeCheck};
use super::value_type::ValueType;

impl Table {
    /// One argument for each setting that has a flag.
    pub fn arguments(&self) -> impl Iterator<Item = Arg> {
        self.settings
            .iter()
            .filter_map(|setting| self.argument(setting))
    }

    fn argument(&self, setting: &Setting) -> Option<Arg> {
        let flag = setting.flag?;
        let is_hidden = self.hide_unsupported_flags && setting.support != Support::Honoured;
        let help = match setting.support {
            Support::Honoured => setting.description(),
            _ if is_hidden => setting.description.to_owned(),
            Support::Inert => format!("No effect. {}", setting.description),
            Support::Refused => {
                format!("Refused unless it is the default. {}", setting.description)
            }
        };
        let mut argument = Arg::new(flag)
            .long(flag)
            .short((flag == "v").then_some('v'))
            .help(help)
            .help_heading(setting.section)
            .hide(is_hidden);
        if setting.value_type == ValueType::Bool {
            argument = boolean_flag(argument);
        }
        Some(match self.type_check {
            TypeCheck::Layers => accept_any_value(argument, setting.value_type),
            TypeCheck::Parsers => check_value(argument, setting.value_type),
        })
    }
}

/// As in Go, a boolean flag is true by itself, and takes a value only after `=`.
pub fn boolean_flag(argument: Arg) -> Arg {
    argument
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}

fn accept_any_value(argument: Arg, value_type: ValueType) -> Arg {
    let argument = argument.action(ArgAction::Append);
    match value_type {
        ValueType::Bool => argument.value_name("BOOL"),
        _ => argument.value_name("VALUE").allow_hyphen_values(true),
    }
}

fn check_value(argument: Arg, value_type: ValueType) -> Arg {
    let parser = move |text: &str| value_type.parse_flag(&[text]).map(|_| text.to_owned());
    let argument = argument.value_parser(parser);
    match value_type {
        ValueType::Bool => argument.value_name("BOOLEAN"),
        ValueType::Int | ValueType::Int32 | ValueType::Positive => {
            argument.value_name("NUMBER").allow_negative_numbers(true)
        }
        ValueType::Duration | ValueType::UnsignedDuration => argument.value_name("DURATION"),
        ValueType::List
        | ValueType::Map
        | ValueType::Thresholds
        | ValueType::FeatureGates
        | ValueType::Headers
        | ValueType::Reservations
        | ValueType::Taints => argument.value_name("LIST").action(ArgAction::Append),
        ValueType::Text | ValueType::Path | ValueType::OptionalPath | ValueType::Structure => {
            argument.value_name("TEXT")
        }
    }
}
