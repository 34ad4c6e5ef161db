//! Works out from the flags and the configuration file what the proxy is asked to do.

use std::env;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use component::config::{Layers, Setting, Support, UnusedField};
use component::document::{self, ErrorKind};
use component::features::Release;
use component::logging::Format;
use serde_json::Value;

use super::error::{Error, invalid_field};
use super::features::{self, RELEASE_FLAG, RELEASE_LIMIT_VARIABLE, RELEASE_VARIABLE};
use super::file::KubeProxyConfiguration;
use super::flags::TABLE;
use super::node_ports::LOCALHOST;
use super::validated::Config;
use crate::model::{Algorithm, parse_ip};

pub(crate) enum Action {
    Run(Config),
    /// `--init-only`: set the sysctls, mount bpffs, and exit.
    InitOnly(Config),
    /// `--cleanup`: remove our rules, and our pins from this BPF file system.
    CleanUp {
        bpffs: PathBuf,
    },
    PrintVersion(Release),
}

/// What one run of the program is to do, and how it logs.
pub(crate) struct Invocation {
    pub action: Action,
    pub verbosity: u32,
    pub log_format: Format,
    /// Warnings about settings that have no effect, to be logged once logging has started.
    pub warnings: Vec<String>,
}

impl Invocation {
    /// Blocks while it reads the configuration file.
    pub fn from_matches(matches: ArgMatches) -> Result<Self, Error> {
        // The flags are first read alone, because `--version` and `--cleanup` must work with a broken file.
        let mut flags = Layers::new(&TABLE);
        flags.read_flags(&matches)?;
        let ebpf = ebpf_options(&flags)?;
        let requested = features::release(&flags, env::var(RELEASE_VARIABLE).ok().as_deref())?;
        let limit = env::var(RELEASE_LIMIT_VARIABLE).unwrap_or_default();
        let release = requested.min(limit.parse().unwrap_or(requested));
        if is_true(&flags, "version") {
            return Ok(Self::without_config(Action::PrintVersion(release)));
        } else if is_true(&flags, "cleanup") {
            return Ok(Self::without_config(Action::CleanUp { bpffs: ebpf.bpffs }));
        }

        let path = text(&flags, "config").map(PathBuf::from);
        let mut layers = Layers::new(&TABLE);
        let unused_fields = match &path {
            Some(path) => layers.read_file(path)?,
            None => Vec::new(),
        };
        layers.read_flags(&matches)?;
        layers.set_default(RELEASE_FLAG, release.to_string().into());
        let mut warnings = check_flags(&matches, path.as_deref())?;
        warnings.extend(unused_fields.iter().filter_map(field_warning));
        Self::validate(&layers, release, ebpf, warnings).map_err(|kind| match &path {
            Some(path) => Error::InvalidFile(kind.in_file(path)),
            None => Error::InvalidFlags(kind),
        })
    }

    fn without_config(action: Action) -> Self {
        Self {
            action,
            verbosity: 0,
            log_format: Format::Text,
            warnings: Vec::new(),
        }
    }

    fn validate(
        layers: &Layers,
        release: Release,
        ebpf: ebpf::Options,
        mut warnings: Vec<String>,
    ) -> Result<Self, ErrorKind> {
        let file = document::decode::<KubeProxyConfiguration>(layers.document())?.value;
        let log_format = match file.logging.format.as_str() {
            "" | "text" => Format::Text,
            "json" => Format::Json,
            other => {
                let cause = format!("{other:?} is neither text nor json");
                return Err(invalid_field("logging.format", cause));
            }
        };
        let mut config = Config::new(&file, release, text(layers, "master"), ebpf)?;
        config.file = text(layers, "config").map(PathBuf::from);
        config.offline_autonomy = is_true(layers, "offline-autonomy");
        config.flagz = layers.shown_flags();
        if config.file.is_none() {
            apply_server_flags(
                layers,
                "healthzBindAddress",
                "healthz-port",
                &mut config.healthz_bind_address,
            )?;
            apply_server_flags(
                layers,
                "metricsBindAddress",
                "metrics-port",
                &mut config.metrics_bind_address,
            )?;
        }
        warnings.extend(features::gate_warnings(&file.feature_gates));
        if file
            .node_port_addresses
            .iter()
            .any(|word| word == LOCALHOST)
            && !config.serves_localhost_node_ports()
        {
            warnings.push(
                "node ports on localhost need the mode iptables or ebpf, and localhostNodePorts"
                    .to_owned(),
            );
        }
        let scheduler = &file.ipvs.scheduler;
        if !scheduler.is_empty() && Algorithm::from_ipvs_scheduler(scheduler).is_none() {
            warnings.push(format!(
                "the IPVS scheduler {scheduler:?} has no equivalent, so backends are served in turn"
            ));
        }
        let action = if is_true(layers, "init-only") {
            Action::InitOnly(config)
        } else {
            Action::Run(config)
        };
        Ok(Self {
            action,
            verbosity: file.logging.verbosity,
            log_format,
            warnings,
        })
    }
}

/// An empty address or the port 0 switches a server off. Any other port applies to an address that has none.
fn apply_server_flags(
    layers: &Layers,
    field: &str,
    port_flag: &str,
    address: &mut Option<SocketAddr>,
) -> Result<(), ErrorKind> {
    let given = layers.given(field).and_then(Value::as_str);
    let port = layers
        .given(port_flag)
        .and_then(Value::as_i64)
        .map(u16::try_from)
        .transpose();
    let port =
        port.map_err(|_| invalid_field(field, format!("--{port_flag} must be from 0 to 65535")))?;
    if given == Some("") || port == Some(0) {
        *address = None;
    } else if let Some((ip, port)) = given.and_then(parse_ip).zip(port) {
        *address = Some(SocketAddr::new(ip, port));
    }
    Ok(())
}

fn is_true(layers: &Layers, key: &str) -> bool {
    layers.given(key) == Some(&Value::Bool(true))
}

/// The given string unless it is empty, and else the default.
fn text(layers: &Layers, key: &str) -> Option<String> {
    let given = layers.given(key).and_then(Value::as_str);
    let text = given
        .filter(|text| !text.is_empty())
        .or_else(|| TABLE.find(key)?.default)?;
    Some(text.to_owned())
}

fn ebpf_options(flags: &Layers) -> Result<ebpf::Options, Error> {
    let max_backends = flags
        .value("ebpf-max-backends")
        .and_then(|number| u32::try_from(number.as_u64()?).ok())
        .filter(|number| *number > 0)
        .ok_or(Error::MaxBackendsTooLow)?;
    Ok(ebpf::Options {
        cgroup_root: text(flags, "cgroup-root").unwrap_or_default().into(),
        bpffs: text(flags, "bpffs").unwrap_or_default().into(),
        max_backends,
    })
}

/// Fails on a refused flag, and returns a warning for each flag that has no effect.
fn check_flags(matches: &ArgMatches, file: Option<&Path>) -> Result<Vec<String>, Error> {
    let mut warnings = Vec::new();
    for setting in &TABLE.settings {
        let Some(flag) = setting.flag else { continue };
        if setting.flag_values(matches).is_none() {
            continue;
        }
        let reason = setting.description;
        match setting.support {
            Support::Honoured if file.is_some() && TABLE.is_ignored_with_file(setting) => {
                warnings.push(format!("--{flag} has no effect beside --config"));
            }
            Support::Honoured => {}
            Support::Inert => warnings.push(format!("--{flag} has no effect: {reason}")),
            Support::Refused => return Err(Error::RefusedFlag { flag, reason }),
        }
    }
    Ok(warnings)
}

/// kubeadm writes out every field, most of them with a zero value, so those cause no warning.
fn field_warning(field: &UnusedField) -> Option<String> {
    let path = field.path();
    if field.is_known {
        return (!is_zero_value(&field.value)).then(|| format!("the field {path} has no effect"));
    }
    // An inert field gets here if its whole path is written as one key, such as `logging.vmodule`.
    let is_inert = TABLE
        .find(&path)
        .is_some_and(|setting| setting.support == Support::Inert && !setting.fields.is_empty());
    if is_inert || field.value.is_null() {
        return None;
    }
    let is_in_manual =
        |setting: &Setting| setting.flag.is_some() || setting.support == Support::Inert;
    let known = TABLE
        .fields()
        .filter_map(|(name, setting)| is_in_manual(setting).then_some(name));
    let suggestion = document::closest_name(&path, known)
        .map(|name| format!("; did you mean {name}?"))
        .unwrap_or_default();
    Some(format!("the field {path} is unknown{suggestion}"))
}

fn is_zero_value(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_zero_value),
        Value::Array(items) => items.is_empty(),
        Value::String(text) => ["", "0", "0s"].contains(&text.as_str()),
        other => other.is_null() || other == false || other == 0,
    }
}
