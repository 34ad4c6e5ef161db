//! Turns the merged settings into a [`Config`]: defaults, support checks, deserialization and validation.

use std::path::PathBuf;
use std::time::Duration;

use clap::ArgMatches;
use component::config::{Layers, Setting, Support};
use component::document::{self, Decoded, ErrorKind};
use component::features::{self, Features, Gate, GivenGates, Release};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::Error;
use super::memory::OLD_THROTTLING_FACTOR;
use super::model::Config;
use super::table::TABLE;
use super::{sources, validate, version_skew};

const REDUCED_MAX_CRASH_BACKOFF: Duration = Duration::from_secs(60);

/// Each setting that may differ from its default only while a feature gate is on, with that gate.
const GATED_SETTINGS: [(&str, Gate); 5] = [
    ("defaultPodSysctls", Gate::DefaultPodSysctls),
    ("shutdownGracePeriod", Gate::GracefulNodeShutdown),
    (
        "shutdownGracePeriodByPodPriority",
        Gate::GracefulNodeShutdownBasedOnPodPriority,
    ),
    ("imageMaximumGCAge", Gate::ImageMaximumGCAge),
    (
        "crashLoopBackOff.maxContainerRestartPeriod",
        Gate::KubeletCrashLoopBackOffMax,
    ),
];

/// The settings whose gate is on by default only after 1.34.
const SETTINGS_OF_LATER_GATES: [(&str, Gate); 4] = [
    (
        "crashLoopBackOff.maxContainerRestartPeriod",
        Gate::KubeletCrashLoopBackOffMax,
    ),
    (
        "imagePullCredentialsVerificationPolicy",
        Gate::KubeletEnsureSecretPulledImages,
    ),
    (
        "preloadedImagesVerificationAllowlist",
        Gate::KubeletEnsureSecretPulledImages,
    ),
    ("memoryReservationPolicy", Gate::MemoryQoS),
];

/// The gates that change isolation or security upstream, and that are not implemented here.
const REFUSED_GATES: [Gate; 1] = [Gate::RuntimeClassInImageCriApi];

/// Loads the configuration, and fails on the first setting that cannot be honoured. Blocks.
pub(crate) fn load(matches: &ArgMatches) -> Result<Config, Error> {
    let (config, refusals) = load_with_refusals(matches)?;
    refusals.into_iter().next().map_or(Ok(config), Err)
}

/// Loads the configuration, and returns an error beside it for each setting that cannot be honoured. Blocks.
pub(crate) fn load_with_refusals(matches: &ArgMatches) -> Result<(Config, Vec<Error>), Error> {
    let mut warnings = Vec::new();
    let mut layers = sources::read(matches, &mut warnings)?;
    let features = read_features(&layers, &mut warnings)?;
    set_dependent_defaults(&mut layers, features);
    let mut refusals = check_support(&layers, &mut warnings);
    let mut config = decode(&layers)?.value;
    config.features = features;
    if features.enabled(Gate::ReduceDefaultCrashLoopBackOffDecay)
        && !features.enabled(Gate::KubeletCrashLoopBackOffMax)
    {
        config.max_container_restart_period = REDUCED_MAX_CRASH_BACKOFF;
    }
    config.node_name = node_name(&config.node_name, &layers)?;
    refusals.extend(check_feature_gates(features, &layers).err());
    validate::validate(&config).map_err(|violation| Error::Invalid {
        origin: layers.origin(violation.key),
        message: violation.message,
    })?;
    check_minimum_image_age(features, &layers)?;
    if config.tls_cert_file.is_none() && !config.server_tls_bootstrap {
        // Upstream's `/configz` shows the paths of the self-signed certificate.
        let (certificate, key) = config.self_signed_certificate_paths();
        layers.set_default("tlsCertFile", certificate.to_string_lossy().into());
        layers.set_default("tlsPrivateKeyFile", key.to_string_lossy().into());
    }
    if config.qos_reserved.memory.is_some() && !features.enabled(Gate::QOSReserved) {
        let origin = layers.origin("qosReserved");
        warnings.push(format!(
            "{origin} has no effect without the feature gate QOSReserved."
        ));
    }
    config.configz = layers.document_with_defaults();
    config.flagz = layers.shown_flags();
    config.warnings = warnings;
    Ok((config, refusals))
}

/// The release that `--emulated-version` names. It reads no file, so `--version` works with a broken one.
pub(crate) fn emulated_release(matches: &ArgMatches) -> Result<Release, Error> {
    let mut flags = Layers::new(&TABLE);
    flags.read_flags(matches)?;
    read_setting(&flags, "emulated-version")
}

fn read_features(layers: &Layers, warnings: &mut Vec<String>) -> Result<Features, Error> {
    let gates: GivenGates = read_setting(layers, "featureGates")?;
    for gate in features::inert_gates(&gates, Gate::ALL) {
        warnings.push(format!("the feature gate {gate} has no effect"));
    }
    let root_dir: PathBuf = read_setting(layers, "root-dir")?;
    let features_of = |release| {
        Features::new(release, &gates).map_err(|error| Error::Invalid {
            origin: layers.origin("featureGates"),
            message: error.to_string(),
        })
    };
    let requested = read_setting(layers, "emulated-version")?;
    let mut features = features_of(version_skew::apply_record(&root_dir, requested))?;
    // A configuration that is right for the requested release must also start while the API server holds it back.
    for (key, gate) in SETTINGS_OF_LATER_GATES {
        let is_default = gate.stage(requested).is_on_by_default() && !features.is_turned_off(gate);
        if is_default && layers.given(key).is_some() {
            features = features.with(gate, true);
        }
    }
    Ok(features)
}

fn read_setting<T: DeserializeOwned + Default>(layers: &Layers, key: &str) -> Result<T, Error> {
    let value = layers.value(key).map(serde_json::from_value).transpose();
    let value = value.map_err(|error| Error::Invalid {
        origin: layers.origin(key),
        message: error.to_string(),
    })?;
    Ok(value.unwrap_or_default())
}

/// The defaults that follow from the release, and from other settings, whichever source gave those.
fn set_dependent_defaults(layers: &mut Layers, features: Features) {
    if features.release >= Release::V1_35 {
        layers.set_default("failCgroupV1", true.into());
    }
    if features.enabled(Gate::KubeletEnsureSecretPulledImages) {
        layers.set_default(
            "imagePullCredentialsVerificationPolicy",
            "NeverVerifyPreloadedImages".into(),
        );
    }
    if features.release >= Release::V1_36 {
        layers.set_default("memoryReservationPolicy", "None".into());
    }
    if features.release < Release::V1_37 {
        layers.set_default("memoryThrottlingFactor", OLD_THROTTLING_FACTOR.into());
    }
    let parallel_pulls = layers.given("maxParallelImagePulls");
    if parallel_pulls.and_then(Value::as_i64) > Some(1) {
        layers.set_default("serializeImagePulls", false.into());
    }
}

/// Of the settings that differ from their default, warns of the inert ones and returns errors for the refused ones.
fn check_support(layers: &Layers, warnings: &mut Vec<String>) -> Vec<Error> {
    let mut refusals = Vec::new();
    for setting in &TABLE.settings {
        if !layers.differs_from_default(setting) {
            continue;
        }
        let origin = layers.origin(setting.key());
        let reason = setting.description;
        match setting.support {
            Support::Honoured => {}
            Support::Inert => warnings.push(format!("{origin} has no effect. {reason}.")),
            Support::Refused => refusals.push(Error::Refused { origin, reason }),
        }
    }
    refusals
}

pub(super) fn decode(layers: &Layers) -> Result<Decoded<Config>, Error> {
    let honoured = TABLE
        .settings
        .iter()
        .filter(|setting| setting.support == Support::Honoured);
    let values = honoured.filter_map(|setting| {
        let value = layers.value(setting.key())?;
        let value = setting.value_type.to_deserializable(&value)?;
        Some((setting.key().to_owned(), value))
    });
    document::decode(Value::Object(values.collect())).map_err(|kind| decode_error(kind, layers))
}

/// Attributes serde's error to the flag or field that caused it.
fn decode_error(kind: ErrorKind, layers: &Layers) -> Error {
    let ErrorKind::Field { field, cause } = kind else {
        return Error::Invalid {
            origin: layers.origin("config"),
            message: kind.to_string(),
        };
    };
    // serde's path may continue into the setting's value. If a required setting is empty, only the message names it.
    let key = TABLE
        .settings
        .iter()
        .map(Setting::key)
        .filter(|key| field.starts_with(key) || cause == format!("missing field `{key}`"))
        .max_by_key(|key| key.len());
    Error::Invalid {
        origin: layers.origin(key.unwrap_or(&field)),
        message: cause,
    }
}

/// As upstream's `GetHostname`: the override or else the hostname, trimmed and in lower case.
fn node_name(hostname_override: &str, layers: &Layers) -> Result<String, Error> {
    let origin = layers.origin("hostname-override");
    let name = if hostname_override.is_empty() {
        match nix::unistd::gethostname() {
            Ok(hostname) => hostname.to_string_lossy().into_owned(),
            Err(cause) => return Err(Error::Hostname { origin, cause }),
        }
    } else {
        hostname_override.to_owned()
    };
    match name.trim() {
        "" => Err(Error::EmptyNodeName { origin }),
        name => Ok(name.to_lowercase()),
    }
}

/// This needs the value as it was given, since a negative duration is decoded as zero.
fn check_minimum_image_age(features: Features, layers: &Layers) -> Result<(), Error> {
    let key = "imageMinimumGCAge";
    let given = layers.given(key).and_then(Value::as_str);
    if features.release >= Release::V1_36 && given.is_some_and(|age| age.starts_with('-')) {
        return Err(Error::Invalid {
            origin: layers.origin(key),
            message: "must not be negative".to_owned(),
        });
    }
    Ok(())
}

fn check_feature_gates(features: Features, layers: &Layers) -> Result<(), Error> {
    if let Some(&gate) = REFUSED_GATES.iter().find(|gate| features.enabled(**gate)) {
        return Err(Error::RefusedFeatureGate {
            origin: layers.origin("featureGates"),
            gate,
        });
    }
    for (key, gate) in GATED_SETTINGS {
        let is_set = TABLE
            .find(key)
            .is_some_and(|setting| layers.differs_from_default(setting));
        if is_set && !features.enabled(gate) {
            let origin = layers.origin(key);
            return Err(Error::NeedsFeatureGate { origin, gate });
        }
    }
    Ok(())
}
