//! Flags and `KubeProxyConfiguration` become one validated value.

mod file;
mod flags;
#[cfg(test)]
mod tests;
mod validated;

use std::path::{Path, PathBuf};

use component::document::{self, Decoded, Problem};
use component::logging::Format;
use file::File;
use flags::Flags;
pub(crate) use flags::command;
use serde_json::{Value, json};
pub(crate) use validated::{Config, Mode};

const DEFAULT_MAX_BACKENDS: u32 = 131072;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    File(#[from] document::Error),
    #[error("{0}")]
    Flags(String),
}

pub(crate) enum Action {
    Run(Config),
    Tune(Config),
    /// With the place of the BPF file system.
    CleanUp(PathBuf),
    PrintVersion,
}

pub(crate) struct Invocation {
    pub action: Action,
    pub verbosity: u32,
    pub log_format: Format,
    /// About settings that have no effect, to be logged once logging has started.
    pub notices: Vec<String>,
}

impl Invocation {
    pub fn of(given: clap::ArgMatches) -> Result<Self, Error> {
        let flags = Flags(given);
        let plain = |action| {
            Ok(Self {
                action,
                verbosity: 0,
                log_format: Format::Text,
                notices: Vec::new(),
            })
        };
        let ebpf = ebpf_options(&flags)?;
        if flags.is_on("version") {
            return plain(Action::PrintVersion);
        } else if flags.is_on("cleanup") {
            return plain(Action::CleanUp(ebpf.bpffs));
        }
        let path = flags.text("config").map(PathBuf::from);
        let mut document = match &path {
            Some(path) => read(path)?,
            None => json!({}),
        };
        let mut notices = Vec::new();
        flags
            .apply(&mut document, &mut notices)
            .map_err(Error::Flags)?;
        Self::validate(document, &flags, ebpf, notices).map_err(|problem| match &path {
            Some(path) => problem.in_file(path).into(),
            None => Error::Flags(format!("the flags are wrong in the {problem}")),
        })
    }

    fn validate(
        document: Value,
        flags: &Flags,
        ebpf: ebpf::Options,
        mut notices: Vec<String>,
    ) -> Result<Self, Problem> {
        let Decoded {
            value: file,
            unknown_fields,
        } = document::decode::<File>(document.clone())?;
        notices.extend(
            unknown_fields
                .iter()
                .filter_map(|field| notice(field, &document)),
        );
        let log_format = match file.logging.format.as_str() {
            "" | "text" => Format::Text,
            "json" => Format::Json,
            other => {
                return Err(invalid(
                    "logging.format",
                    format!("{other:?} is neither text nor json"),
                ));
            }
        };
        let mut config = Config::new(&file, flags.text("master"), ebpf)?;
        // In a file, an empty address asks for the default. As a flag, it asks for none.
        let is_off = |flag| flags.text("config").is_none() && flags.get(flag) == Some("".into());
        config
            .healthz_address
            .take_if(|_| is_off("healthz-bind-address"));
        config
            .metrics_address
            .take_if(|_| is_off("metrics-bind-address"));
        let action = if flags.is_on("init-only") {
            Action::Tune(config)
        } else {
            Action::Run(config)
        };
        Ok(Self {
            action,
            verbosity: file.logging.verbosity,
            log_format,
            notices,
        })
    }
}

fn read(path: &Path) -> Result<Value, document::Error> {
    let document = document::read(path)?;
    for (field, wanted) in [("apiVersion", file::API_VERSION), ("kind", file::KIND)] {
        if document[field] != wanted {
            return Err(invalid(
                field,
                format!("it is {}, and must be {wanted}", document[field]),
            )
            .in_file(path));
        }
    }
    Ok(document)
}

fn ebpf_options(flags: &Flags) -> Result<ebpf::Options, Error> {
    let path = |flag, default: &str| {
        flags
            .text(flag)
            .unwrap_or_else(|| default.to_owned())
            .into()
    };
    let max_backends = match flags.get("ebpf-max-backends").map(|number| number.as_u64()) {
        None => DEFAULT_MAX_BACKENDS,
        Some(Some(number @ 1..)) => number as u32,
        Some(_) => {
            return Err(Error::Flags(
                "--ebpf-max-backends must be at least 1".into(),
            ));
        }
    };
    Ok(ebpf::Options {
        cgroup_root: path("cgroup-root", "/sys/fs/cgroup"),
        bpffs: path("bpffs", "/sys/fs/bpf"),
        max_backends,
    })
}

/// kubeadm writes out every field, most of them empty, and those are not worth a word.
fn notice(field: &str, document: &Value) -> Option<String> {
    if file::IGNORED.contains(&field) {
        let value = field.split('.').fold(document, |parent, key| &parent[key]);
        return (!is_blank(value)).then(|| format!("the field {field} has no effect"));
    }
    let guess = document::nearest(field, flags::fields().chain(file::IGNORED));
    Some(format!(
        "the field {field} is unknown{}",
        guess
            .map(|name| format!("; did you mean {name}?"))
            .unwrap_or_default()
    ))
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Array(items) => items.is_empty(),
        Value::String(text) => ["", "0", "0s"].contains(&text.as_str()),
        other => other.is_null() || other == false || other == 0,
    }
}

fn invalid(field: &str, cause: impl Into<String>) -> Problem {
    Problem::Field {
        field: field.to_owned(),
        cause: cause.into(),
    }
}
