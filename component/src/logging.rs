//! Logs on standard error, as text or JSON.

use std::fmt;
use std::sync::OnceLock;

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    serde::Deserialize,
    serde::Serialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// Starts logging at klog's `--v`: debug lines from 4, and those of our libraries from 8.
pub fn init(verbosity: u32, format: Format) {
    let (filter, handle) = reload::Layer::new(filter(verbosity));
    FILTER.get_or_init(|| handle);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false);
    let lines = match format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
}

pub(crate) fn set_verbosity(verbosity: u32) {
    FILTER
        .get()
        .and_then(|handle| handle.reload(filter(verbosity)).ok());
}

fn filter(verbosity: u32) -> Targets {
    let ours = if verbosity >= 4 {
        Level::DEBUG
    } else {
        Level::INFO
    };
    let filter = Targets::new()
        .with_targets(["component", "ebpf", "kubelet_rs", "proxy_rs"].map(|name| (name, ours)));
    if verbosity >= 8 {
        filter.with_default(Level::DEBUG)
    } else {
        // kube logs each failed request, which its callers report better.
        filter
            .with_default(Level::WARN)
            .with_target("kube", LevelFilter::OFF)
    }
}

/// Shows an error and its causes on one line.
pub struct Causes<'a>(pub &'a (dyn std::error::Error + 'static));

impl fmt::Display for Causes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = String::new();
        for error in std::iter::successors(Some(self.0), |error| error.source()) {
            let text = match error.downcast_ref() {
                Some(kube::Error::Api(status)) => return write!(f, "{line}{}", status.message),
                _ => error.to_string(),
            };
            // Many libraries print their source as well as returning it.
            if !line.contains(&text) {
                line = line + &text + ": ";
            }
        }
        f.write_str(line.trim_end_matches(": "))
    }
}
