//! The table of a daemon's flags and fields.

use clap::ArgMatches;
use serde_json::Value;

use super::value_type::ValueType;

/// A daemon's settings, and the rules by which it reads them.
pub struct Table {
    /// What a configuration file must have as `apiVersion`.
    pub api_version: &'static str,
    /// What a configuration file must have as `kind`.
    pub kind: &'static str,
    pub precedence: Precedence,
    pub type_check: TypeCheck,
    /// Whether `--help` leaves out the flags that are inert or refused.
    pub hide_unsupported_flags: bool,
    pub settings: Vec<Setting>,
}

/// Which of a flag and a configuration file wins.
#[derive(Clone, Copy)]
pub enum Precedence {
    /// A flag overrides the file's field, as in the kubelet.
    Flags,
    /// With a file, flags that stand for fields are ignored, as in kube-proxy.
    File {
        /// These flags still override the file, unless their value is empty.
        except: &'static [&'static str],
    },
}

/// Where a value of the wrong type is rejected.
#[derive(Clone, Copy, PartialEq)]
pub enum TypeCheck {
    /// [`Layers`](super::Layers) checks each value against its setting's [`ValueType`], and puts it in canonical form.
    Layers,
    /// clap checks flags as it parses them. Fields stay as they were written, and serde checks them.
    Parsers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Support {
    Honoured,
    /// Accepted, but without effect.
    Inert,
    /// Stops the daemon from starting.
    Refused,
}

/// One row of a [`Table`].
#[derive(Debug)]
pub struct Setting {
    /// The heading in `--help` and in the manual.
    pub section: Option<&'static str>,
    /// The dotted paths in the configuration file that the flag stands for.
    pub fields: Vec<&'static str>,
    pub flag: Option<&'static str>,
    pub value_type: ValueType,
    /// As a flag would spell it.
    pub default: Option<&'static str>,
    pub support: Support,
    /// What the setting does, or why it is not honoured.
    pub description: &'static str,
}

impl Setting {
    /// The name under which the value is looked up: its first field, or else its flag.
    pub fn key(&self) -> &'static str {
        let field = self.fields.first().copied();
        field.or(self.flag).unwrap_or_default()
    }

    pub fn default_value(&self) -> Option<Value> {
        self.value_type.parse_flag(&[self.default?]).ok()
    }

    /// The note with the default, as `--help` shows it for an honoured flag.
    pub fn description(&self) -> String {
        match self.default {
            Some(default) => format!("{} [default: {default}]", self.description),
            None => self.description.to_owned(),
        }
    }

    /// The value of each occurrence of the flag on the command line, or `None` if there is none.
    pub fn flag_values<'a>(&self, matches: &'a ArgMatches) -> Option<Vec<&'a str>> {
        let values = matches.get_many::<String>(self.flag?)?;
        Some(values.map(String::as_str).collect())
    }
}

impl Table {
    pub fn find(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.key() == key)
    }

    /// The path of each field, with its setting.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, &Setting)> {
        self.settings
            .iter()
            .flat_map(|setting| setting.fields.iter().map(move |field| (*field, setting)))
    }

    /// Whether the setting's flag has no effect once a configuration file is given.
    pub fn is_ignored_with_file(&self, setting: &Setting) -> bool {
        match self.precedence {
            Precedence::Flags => false,
            Precedence::File { except } => {
                !setting.fields.is_empty() && !except.iter().any(|flag| setting.flag == Some(*flag))
            }
        }
    }
}

/// Reads rows of the form `fields | flag | type | default | support | note`, where `-` is an empty cell.
/// A line in brackets begins a section, and `#` begins a comment.
///
/// # Panics
/// If a row is malformed, which is a mistake in the source.
pub fn parse_settings(text: &'static str) -> Vec<Setting> {
    let mut section = None;
    let mut settings = Vec::new();
    for line in text.lines() {
        if let Some(title) = line.strip_prefix('[') {
            section = Some(title.trim_end_matches(']'));
        } else if !line.is_empty() && !line.starts_with('#') {
            let setting = parse_row(section, line);
            settings.push(setting.unwrap_or_else(|| panic!("bad row in settings.txt: {line}")));
        }
    }
    settings
}

fn parse_row(section: Option<&'static str>, line: &'static str) -> Option<Setting> {
    let cells: Vec<_> = line.split(" | ").collect();
    let [fields, flag, value_type, default, support, description] = cells[..] else {
        return None;
    };
    let unless_empty = |cell: &'static str| (cell != "-").then_some(cell);
    let support = match support {
        "honoured" => Support::Honoured,
        "inert" => Support::Inert,
        "refused" => Support::Refused,
        _ => return None,
    };
    Some(Setting {
        section,
        fields: fields.split(", ").filter_map(unless_empty).collect(),
        flag: unless_empty(flag),
        value_type: ValueType::from_name(value_type)?,
        default: unless_empty(default),
        support,
        description,
    })
}
