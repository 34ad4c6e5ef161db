//! What systemd says about a service. Everything here blocks.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};

const PROPERTIES: &str = "--property=Id,LoadState,ActiveState,SubState,InvocationID,ExecStart,\
    ExecMainStartTimestampMonotonic,Environment,EnvironmentFiles,FragmentPath,DropInPaths";

/// Returns what it prints.
pub(super) fn systemctl(arguments: &[&str]) -> Result<String> {
    // In a group of its own, it finishes its step when the user presses Ctrl-C.
    let mut command = Command::new("systemctl");
    let output = command.args(arguments).process_group(0).output();
    let output = output.context("cannot run systemctl")?;
    ensure!(
        output.status.success(),
        "`systemctl {}` failed: {}",
        arguments.join(" "),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A service's properties at one moment. A property may have several values.
#[derive(Clone, Debug)]
pub(super) struct Unit(Vec<(String, String)>);

impl Unit {
    /// systemd also answers for a unit that does not exist.
    pub(super) fn show(name: &str) -> Result<Self> {
        Ok(Self::parse(&systemctl(&["show", PROPERTIES, "--", name])?))
    }

    /// The services that are loaded, and the installed ones whose names begin with one of the prefixes.
    pub(super) fn all(prefixes: &[&str]) -> Result<Vec<Self>> {
        let files = systemctl(&["list-unit-files", "--type=service", "--no-legend"])?;
        let names = files.lines().flat_map(|line| line.split(' ').next());
        let installed = names.filter(|name| {
            !name.contains('@') && prefixes.iter().any(|prefix| name.starts_with(prefix))
        });
        let arguments = ["show", PROPERTIES, "--", "*.service"].into_iter();
        let shown = systemctl(&arguments.chain(installed).collect::<Vec<_>>())?;
        let units = shown.split("\n\n").map(Self::parse).filter(Self::exists);
        let by_name: BTreeMap<_, _> = units.map(|unit| (unit.name().to_owned(), unit)).collect();
        Ok(by_name.into_values().collect())
    }

    pub(super) fn parse(shown: &str) -> Self {
        let pairs = shown.lines().filter_map(|line| line.split_once('='));
        Self(
            pairs
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        )
    }

    fn values(&self, property: &str) -> impl Iterator<Item = &str> {
        let pairs = self.0.iter().filter(move |(key, _)| key == property);
        pairs.map(|(_, value)| value.as_str())
    }

    fn value(&self, property: &str) -> &str {
        self.values(property).next().unwrap_or_default()
    }

    pub(super) fn name(&self) -> &str {
        self.value("Id")
    }

    pub(super) fn exists(&self) -> bool {
        self.value("LoadState") == "loaded"
    }

    pub(super) fn is_active(&self) -> bool {
        self.value("ActiveState") == "active"
    }

    /// Also true while it starts, and between the runs of a crash loop.
    pub(super) fn is_started(&self) -> bool {
        self.is_active() || self.value("ActiveState") == "activating"
    }

    pub(super) fn has_crashed(&self) -> bool {
        self.value("ActiveState") == "failed" || self.value("SubState").starts_with("auto-restart")
    }

    /// Identifies the present run. `None` unless the main process is running.
    pub(super) fn invocation_id(&self) -> Option<&str> {
        matches!(self.value("SubState"), "start" | "start-post" | "running")
            .then(|| self.value("InvocationID"))
    }

    /// When the main process began, in whole seconds as logs and heartbeats have it. systemd's own wall-clock time is
    /// in the local zone and language.
    pub(super) fn started_at_second(&self) -> i64 {
        let started = self.value("ExecMainStartTimestampMonotonic").parse();
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let age = now.saturating_sub(Duration::from_micros(started.unwrap_or_default()));
        (Timestamp::now() - age).as_second()
    }

    /// The unit's file and its drop-ins, in the order in which they apply.
    pub(super) fn files(&self) -> impl Iterator<Item = PathBuf> {
        let paths = ["FragmentPath", "DropInPaths"].map(|property| self.value(property));
        let paths = paths.into_iter().flat_map(str::split_whitespace);
        paths.map(PathBuf::from)
    }

    /// The variables of `Environment` and `EnvironmentFile`.
    pub(super) fn environment(&self) -> BTreeMap<String, String> {
        let assignments = shlex::split(self.value("Environment")).unwrap_or_default();
        let assignments = assignments.iter().filter_map(|word| word.split_once('='));
        let mut variables: BTreeMap<_, _> = assignments
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        for file in self.values("EnvironmentFiles") {
            let (path, _) = file.rsplit_once(" (ignore_errors=").unwrap_or((file, ""));
            let text = fs::read_to_string(path).unwrap_or_default();
            variables.extend(parse_environment_file(&text));
        }
        variables
    }

    /// The program of `ExecStart` and its arguments, with variables expanded. systemd shows no quotes here, so an
    /// argument with a space comes out as two.
    pub(super) fn command_line(&self) -> Vec<String> {
        let (_, words) = self
            .value("ExecStart")
            .split_once("argv[]=")
            .unwrap_or_default();
        let (words, _) = words.split_once(" ; ignore_errors=").unwrap_or_default();
        let variables = if words.contains('$') {
            self.environment()
        } else {
            BTreeMap::new()
        };
        let expand = |word: &str| match word.strip_prefix('$') {
            Some(name) if !name.starts_with('{') => {
                let value = variables.get(name).map_or("", String::as_str);
                shlex::split(value).unwrap_or_default()
            }
            _ => vec![
                variables
                    .iter()
                    .fold(word.to_owned(), |word, (name, value)| {
                        word.replace(&format!("${{{name}}}"), value)
                    }),
            ],
        };
        words.split_whitespace().flat_map(expand).collect()
    }
}

fn parse_environment_file(text: &str) -> Vec<(String, String)> {
    let text = text.replace("\r\n", "\n").replace("\\\n", "");
    let lines = text.lines().map(str::trim);
    let assignments = lines.filter(|line| !line.starts_with(['#', ';']));
    let parse = |line: &str| {
        let (name, value) = line.split_once('=')?;
        let value = value.trim();
        let value = if value.starts_with(['"', '\'']) {
            shlex::split(value)?.concat()
        } else {
            value.to_owned()
        };
        Some((name.trim().to_owned(), value))
    };
    assignments.filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_has_the_variables_of_the_unit_and_its_files() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "# B=no\r\nB=\"--b=1 \\\r\n--c=2\"\r\nNAME='n'\r\n";
        fs::write(&file, text).unwrap();
        let unit = Unit::parse(&format!(
            "ExecStart={{ path=/k ; argv[]=/k $A $B $UNSET --n=${{NAME}} ; ignore_errors=no ; pid=0 }}\n\
             Environment=\"A=--a 0\" B=early\n\
             EnvironmentFiles=/absent (ignore_errors=yes)\n\
             EnvironmentFiles={} (ignore_errors=no)\n",
            file.path().display()
        ));
        let expected = ["/k", "--a", "0", "--b=1", "--c=2", "--n=n"];
        assert_eq!(unit.command_line(), expected);
    }
}
