//! What a command tells an operator: a verdict and tables, as text or JSON.

use std::io::Write;
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use clap::{Arg, ArgMatches};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Debug, Deserialize, Serialize)]
pub struct Report {
    pub is_well: bool,
    pub summary: String,
    pub tables: Vec<Table>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Table {
    name: String,
    columns: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// The name and the columns are the keys in JSON.
    pub fn new<const N: usize>(
        name: &str,
        columns: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            columns: columns.map(str::to_owned).into(),
            rows: rows.into_iter().map(Vec::from).collect(),
        }
    }

    fn lines(&self) -> Vec<String> {
        let header: Vec<_> = self
            .columns
            .iter()
            .map(|column| column.to_uppercase())
            .collect();
        let rows = self
            .rows
            .iter()
            .map(|row| row.iter().map(|cell| harmless(cell)).collect());
        let rows: Vec<Vec<String>> = std::iter::once(header).chain(rows).collect();
        let width = |column: usize| {
            rows.iter()
                .filter_map(|row| row.get(column))
                .map(|cell| cell.chars().count())
                .max()
        };
        let widths: Vec<_> = (0..self.columns.len().saturating_sub(1))
            .filter_map(width)
            .chain([0])
            .collect();
        let line = |row: &Vec<String>| {
            let cells = row.iter().zip(&widths).map(|(cell, width)| {
                cell.clone() + &" ".repeat(width.saturating_sub(cell.chars().count()))
            });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        rows.iter().map(line).collect()
    }
}

/// The `-o` of every command that prints a report.
pub fn output_flag() -> Arg {
    Arg::new("output")
        .short('o')
        .long("output")
        .value_parser(["text", "json"])
        .help("The format of the answer")
}

impl Report {
    /// A verdict on what was looked at: each finding has a subject, whether it stands in the way, and words.
    pub fn of_findings(findings: Vec<Finding>, if_well: &str, if_not: &str) -> Self {
        let is_well = findings
            .iter()
            .all(|finding| finding.outcome != Outcome::Blocks);
        let row = |found: Finding| {
            [
                format!("{:?}", found.outcome).to_lowercase(),
                found.subject,
                found.detail,
            ]
        };
        let table = Table::new(
            "findings",
            ["outcome", "subject", "detail"],
            findings.into_iter().map(row),
        );
        Self {
            is_well,
            summary: if is_well { if_well } else { if_not }.to_owned(),
            tables: vec![table],
        }
    }

    /// Exits with 0 if all is well, and with 1 if not. Colour is for a terminal only.
    pub fn print(&self, flags: &ArgMatches) -> ExitCode {
        let is_json = flags
            .get_one::<String>("output")
            .is_some_and(|format| format == "json");
        let text = if is_json {
            format!("{:#}", self.as_json())
        } else {
            self.as_text()
        };
        // The reader may be `head`.
        writeln!(anstream::stdout(), "{text}").ok();
        ExitCode::from(u8::from(!self.is_well))
    }

    fn as_text(&self) -> String {
        let colour = if self.is_well {
            AnsiColor::Green
        } else {
            AnsiColor::Red
        }
        .on_default();
        let mut text = format!("{colour}{}{colour:#}", harmless(&self.summary));
        for table in self.tables.iter().filter(|table| !table.rows.is_empty()) {
            let (lines, bold) = (table.lines(), Style::new().bold());
            text += &format!("\n\n{bold}{}{bold:#}\n{}", lines[0], lines[1..].join("\n"));
        }
        text
    }

    fn as_json(&self) -> Value {
        let mut whole = json!({"ok": self.is_well, "summary": self.summary});
        for Table {
            name,
            columns,
            rows,
        } in &self.tables
        {
            let object = |row: &Vec<String>| {
                columns
                    .iter()
                    .cloned()
                    .zip(row.iter().cloned().map(Value::from))
                    .collect::<Map<_, _>>()
            };
            whole[name] = rows.iter().map(object).collect();
        }
        whole
    }
}

pub struct Finding {
    pub outcome: Outcome,
    pub subject: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ok,
    Note,
    Blocks,
}

impl Outcome {
    pub fn of(self, subject: impl Into<String>, detail: impl ToString) -> Finding {
        Finding {
            outcome: self,
            subject: subject.into(),
            detail: detail.to_string(),
        }
    }
}

/// Text from pods must not steer the terminal.
fn harmless(text: &str) -> String {
    text.trim()
        .chars()
        .map(|c| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_control_characters_stay_text() {
        let rows = [["größer", "\x1b[2J"], ["a", "b\nc"]].map(|row| row.map(str::to_owned));
        assert_eq!(
            Table::new("t", ["x", "y"], rows).lines(),
            ["X       Y", r"größer  \u{1b}[2J", r"a       b\nc"]
        );
    }
}
