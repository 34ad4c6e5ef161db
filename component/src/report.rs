//! The output of a subcommand: a summary and tables, as text or JSON.

use std::io::Write;
use std::process::ExitCode;

use anstyle::{AnsiColor, Style};
use clap::{Arg, ArgMatches};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Debug, Deserialize, Serialize)]
pub struct Report {
    /// Whether nothing is wrong. It decides the exit code.
    #[serde(rename = "is_well")]
    pub is_ok: bool,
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
        let rows = self.rows.iter().map(|row| {
            row.iter()
                .map(|cell| escape_control_characters(cell))
                .collect()
        });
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
    /// The report of a `check` subcommand, which fails if any finding blocks.
    pub fn from_findings(
        findings: Vec<Finding>,
        summary_if_ok: &str,
        summary_if_blocked: &str,
    ) -> Self {
        let is_ok = findings
            .iter()
            .all(|finding| finding.outcome != Outcome::Blocks);
        let row = |finding: Finding| {
            [
                format!("{:?}", finding.outcome).to_lowercase(),
                finding.subject,
                finding.detail,
            ]
        };
        let table = Table::new(
            "findings",
            ["outcome", "subject", "detail"],
            findings.into_iter().map(row),
        );
        Self {
            is_ok,
            summary: if is_ok {
                summary_if_ok
            } else {
                summary_if_blocked
            }
            .to_owned(),
            tables: vec![table],
        }
    }

    /// Returns the exit code: 0 if all is well, and 1 if not. Colour is used only on a terminal.
    pub fn print(&self, matches: &ArgMatches) -> ExitCode {
        let is_json = matches
            .try_get_one::<String>("output")
            .is_ok_and(|format| format.is_some_and(|format| format == "json"));
        let text = if is_json {
            format!("{:#}", self.as_json())
        } else {
            self.as_text()
        };
        // A closed pipe, as with `| head`, is not an error.
        writeln!(anstream::stdout(), "{text}").ok();
        ExitCode::from(u8::from(!self.is_ok))
    }

    fn as_text(&self) -> String {
        let colour = if self.is_ok {
            AnsiColor::Green
        } else {
            AnsiColor::Red
        }
        .on_default();
        let mut text = format!(
            "{colour}{}{colour:#}",
            escape_control_characters(&self.summary)
        );
        for table in self.tables.iter().filter(|table| !table.rows.is_empty()) {
            let lines = table.lines();
            let bold = Style::new().bold();
            text += &format!("\n\n{bold}{}{bold:#}\n{}", lines[0], lines[1..].join("\n"));
        }
        text
    }

    fn as_json(&self) -> Value {
        let mut object = json!({"ok": self.is_ok, "summary": self.summary});
        for Table {
            name,
            columns,
            rows,
        } in &self.tables
        {
            let row_object = |row: &Vec<String>| {
                columns
                    .iter()
                    .cloned()
                    .zip(row.iter().cloned().map(Value::from))
                    .collect::<Map<_, _>>()
            };
            object[name] = rows.iter().map(row_object).collect();
        }
        object
    }
}

/// The result of one check.
pub struct Finding {
    pub outcome: Outcome,
    pub subject: String,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Ok,
    /// Worth knowing, but no obstacle.
    Note,
    /// The daemon cannot run until this is fixed.
    Blocks,
}

impl Outcome {
    pub fn finding(self, subject: impl Into<String>, detail: impl ToString) -> Finding {
        Finding {
            outcome: self,
            subject: subject.into(),
            detail: detail.to_string(),
        }
    }
}

/// Text that comes from pods must not send escape sequences to the terminal.
fn escape_control_characters(text: &str) -> String {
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
    fn columns_line_up_and_control_characters_are_escaped() {
        let rows = [["größer", "\x1b[2J"], ["a", "b\nc"]].map(|row| row.map(str::to_owned));
        assert_eq!(
            Table::new("t", ["x", "y"], rows).lines(),
            ["X       Y", r"größer  \u{1b}[2J", r"a       b\nc"]
        );
    }
}
