//! Flags, a `KubeletConfiguration` and its drop-ins become one validated [`Config`].

mod command;
mod gates;
mod kind;
mod layers;
mod model;
mod table;
#[cfg(test)]
mod tests;
mod validate;

use std::path::PathBuf;

use clap::ArgMatches;
pub(crate) use command::command;
use component::document::{self, Problem};
use layers::Layers;
pub(crate) use model::{
    AuthorizationMode, CgroupDriver, Config, ShutdownPeriod, SwapBehavior, TlsVersion,
};
use serde_json::{Map, Value, json};
use table::{SETTINGS, Support};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    File(#[from] document::Error),
    #[error("{origin}: {cause}")]
    Setting { origin: String, cause: String },
}

impl Config {
    /// Starts logging as configured, and says once what will have no effect.
    pub(crate) fn start_logging(&self) {
        component::logging::init(self.verbosity, self.logging_format);
        for notice in &self.notices {
            tracing::warn!("{notice}");
        }
    }

    /// Where the serving certificate and its key are when they are neither given nor issued.
    pub(crate) fn self_signed_files(&self) -> (PathBuf, PathBuf) {
        (
            self.cert_dir.join("kubelet.crt"),
            self.cert_dir.join("kubelet.key"),
        )
    }

    /// The configuration that these flags give.
    #[cfg(test)]
    pub(crate) fn for_test(flags: &[&str]) -> Self {
        tests::load(flags).unwrap()
    }
}

pub(crate) fn from_flags(flags: &ArgMatches) -> Result<Config, Error> {
    let (config, refusals) = with_refusals(flags)?;
    refusals.into_iter().next().map_or(Ok(config), Err)
}

/// The configuration, and each setting in it that cannot be honoured.
pub(crate) fn with_refusals(flags: &ArgMatches) -> Result<(Config, Vec<Error>), Error> {
    let mut layers = Layers::read(flags)?;
    imply_defaults(&mut layers);
    let mut refusals = check_support(&mut layers);
    let mut config = decode(&layers)?.value;
    config.node_name =
        node_name(&config.node_name).map_err(|cause| layers.invalid("hostname-override", cause))?;
    refusals.extend(check_gates(&config, &mut layers).err());
    validate::validate(&config).map_err(|(key, cause)| layers.invalid(key, cause))?;
    if config.tls_cert_file.is_none() && !config.server_tls_bootstrap {
        let (chain, key) = config.self_signed_files();
        layers.imply("tlsCertFile", chain.to_string_lossy().into());
        layers.imply("tlsPrivateKeyFile", key.to_string_lossy().into());
    }
    config.document = as_document(&layers);
    config.notices = layers.notices;
    Ok((config, refusals))
}

fn imply_defaults(layers: &mut Layers) {
    let given = |key| {
        table::find(key)
            .filter(|_| layers.is_given(key))
            .and_then(|setting| layers.value(setting))
    };
    let (update_frequency, parallel_pulls) = (
        given("nodeStatusUpdateFrequency"),
        given("maxParallelImagePulls"),
    );
    if let Some(frequency) = update_frequency {
        layers.imply("nodeStatusReportFrequency", frequency);
    }
    if parallel_pulls.and_then(|pulls| pulls.as_i64()) > Some(1) {
        layers.imply("serializeImagePulls", false.into());
    }
}

fn check_support(layers: &mut Layers) -> Vec<Error> {
    let mut refusals = Vec::new();
    for setting in SETTINGS.iter() {
        let (key, note) = (setting.key(), setting.note);
        match setting.support {
            _ if !layers.differs_from_default(setting) => {}
            Support::Honoured => {}
            Support::Inert => layers
                .notices
                .push(format!("{} has no effect. {note}.", layers.origin(key))),
            Support::Refused => refusals
                .push(layers.invalid(key, format!("kubelet-rs cannot honour this. {note}."))),
        }
    }
    refusals
}

fn decode(layers: &Layers) -> Result<document::Decoded<Config>, Error> {
    let honoured = SETTINGS
        .iter()
        .filter(|setting| setting.support == Support::Honoured);
    let values = honoured.filter_map(|setting| {
        Some((
            setting.key().into(),
            setting.kind.typed(&layers.value(setting)?)?,
        ))
    });
    document::decode(Value::Object(values.collect())).map_err(|problem| {
        let Problem::Field { field, cause } = problem else {
            return layers.invalid("config", problem);
        };
        // The path may lead into the setting's value; a setting that was emptied is named in the cause alone.
        let keys = SETTINGS.iter().map(table::Setting::key);
        let named =
            keys.filter(|key| field.starts_with(key) || cause == format!("missing field `{key}`"));
        layers.invalid(named.max_by_key(|key| key.len()).unwrap_or(&field), &cause)
    })
}

fn node_name(given: &str) -> Result<String, String> {
    let name = match given {
        "" => nix::unistd::gethostname()
            .map_err(|error| error.to_string())?
            .to_string_lossy()
            .into_owned(),
        given => given.to_owned(),
    };
    Some(name.trim().to_lowercase())
        .filter(|name| !name.is_empty())
        .ok_or_else(|| "the name is empty".to_owned())
}

fn check_gates(config: &Config, layers: &mut Layers) -> Result<(), Error> {
    let gates = &config.feature_gates;
    if let Some((name, position)) = gates.refused() {
        return Err(layers.invalid(
            "featureGates",
            format!("kubelet-rs cannot honour {name}={position}"),
        ));
    }
    layers.notices.extend(
        gates
            .inert()
            .map(|name| format!("the feature gate {name} has no effect")),
    );
    let needs = [
        ("shutdownGracePeriod", "GracefulNodeShutdown"),
        (
            "shutdownGracePeriodByPodPriority",
            "GracefulNodeShutdownBasedOnPodPriority",
        ),
        ("imageMaximumGCAge", "ImageMaximumGCAge"),
        (
            "crashLoopBackOff.maxContainerRestartPeriod",
            "KubeletCrashLoopBackOffMax",
        ),
    ];
    for (key, gate) in needs {
        if !gates.enabled(gate)
            && table::find(key).is_some_and(|setting| layers.differs_from_default(setting))
        {
            return Err(layers.invalid(key, format!("needs the feature gate {gate}")));
        }
    }
    Ok(())
}

fn as_document(layers: &Layers) -> Value {
    let mut whole = Value::Object(Map::new());
    for (field, setting) in table::fields() {
        if let Some(value) = layers.value(setting) {
            document::merge(
                &mut whole,
                field
                    .rsplit('.')
                    .fold(value, |inner, name| json!({name: inner})),
            );
        }
    }
    whole
}
