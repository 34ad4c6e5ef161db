//! Logs on standard error, as text or JSON.

mod json;

use std::fmt;
use std::sync::OnceLock;

use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::JsonFields;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use self::json::FlatJson;

/// The `--v` from which our own debug lines are logged.
const DEBUG_VERBOSITY: u32 = 4;
/// The `--v` from which our libraries' debug lines are logged too.
const LIBRARY_DEBUG_VERBOSITY: u32 = 8;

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

/// Starts logging. `verbosity` is klog's `--v`.
pub fn init(verbosity: u32, format: Format) {
    let (filter, handle) = reload::Layer::new(filter(verbosity));
    FILTER.get_or_init(|| handle);
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false);
    let layer = match format {
        Format::Text => layer.boxed(),
        Format::Json => layer
            .fmt_fields(JsonFields::new())
            .event_format(FlatJson::new())
            .boxed(),
    };
    tracing_subscriber::registry()
        .with(filter)
        .with(layer)
        .init();
}

pub(crate) fn set_verbosity(verbosity: u32) {
    if let Some(handle) = FILTER.get() {
        // Reloading fails only if the subscriber is gone.
        handle.reload(filter(verbosity)).ok();
    }
}

fn filter(verbosity: u32) -> Targets {
    let own_level = if verbosity >= DEBUG_VERBOSITY {
        Level::DEBUG
    } else {
        Level::INFO
    };
    let filter = Targets::new().with_targets(
        ["component", "ebpf", "kubelet_rs", "proxy_rs"].map(|name| (name, own_level)),
    );
    if verbosity >= LIBRARY_DEBUG_VERBOSITY {
        filter.with_default(Level::DEBUG)
    } else {
        // kube logs each failed request, which its callers already report with more context.
        filter
            .with_default(Level::WARN)
            .with_target("kube", LevelFilter::OFF)
            // It dumps every link that it cannot decode, at each listing. Such a link is taken to be up.
            .with_target("netlink_proto", LevelFilter::OFF)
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
