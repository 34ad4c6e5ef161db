//! The table of upstream's flags and fields, which `settings.txt` holds.

use std::sync::LazyLock;

use super::kind::Kind;

pub(super) static SETTINGS: LazyLock<Vec<Setting>> =
    LazyLock::new(|| parse(include_str!("settings.txt")));

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Support {
    Honoured,
    /// Without meaning here.
    Inert,
    Refused,
}

#[derive(Debug)]
pub(super) struct Setting {
    pub(super) section: &'static str,
    /// The dotted path in a `KubeletConfiguration`.
    pub(super) field: Option<&'static str>,
    pub(super) flag: Option<&'static str>,
    pub(super) kind: Kind,
    pub(super) default: Option<&'static str>,
    pub(super) support: Support,
    pub(super) note: &'static str,
}

impl Setting {
    /// The one name that the setting has in the merged values.
    pub(super) fn key(&self) -> &'static str {
        self.field.or(self.flag).unwrap_or_default()
    }
}

pub(super) fn find(key: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.key() == key)
}

pub(super) fn fields() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    SETTINGS
        .iter()
        .filter_map(|setting| Some((setting.field?, setting)))
}

fn parse(table: &'static str) -> Vec<Setting> {
    let mut section = "";
    let mut settings = Vec::new();
    for line in table
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        match line.strip_prefix('[') {
            Some(title) => section = title.trim_end_matches(']'),
            None => settings.push(
                row(section, line).unwrap_or_else(|| panic!("bad row in settings.txt: {line}")),
            ),
        }
    }
    settings
}

fn row(section: &'static str, line: &'static str) -> Option<Setting> {
    let cells: Vec<_> = line.split(" | ").collect();
    let [field, flag, kind, default, support, note] = cells[..] else {
        return None;
    };
    let given = |cell: &'static str| Some(cell).filter(|cell| *cell != "-");
    let support = match support {
        "honoured" => Support::Honoured,
        "inert" => Support::Inert,
        "refused" => Support::Refused,
        _ => return None,
    };
    let (field, flag, default) = (given(field), given(flag), given(default));
    Some(Setting {
        section,
        field,
        flag,
        kind: Kind::named(kind)?,
        default,
        support,
        note,
    })
}
