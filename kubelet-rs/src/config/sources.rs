//! Reads the configuration file, the drop-ins and the flags, in that order.

use std::path::{Path, PathBuf};

use clap::ArgMatches;
use component::config::{Layers, Origin, UnusedField};
use component::document;

use super::error::Error;
use super::table::TABLE;

/// With no `--config`, upstream has these defaults, which let anyone run commands in any container. We do not.
const UPSTREAM_DEFAULTS_WITHOUT_A_FILE: [(&str, &str); 4] = [
    ("authentication.anonymous.enabled", "true"),
    ("authentication.webhook.enabled", "false"),
    ("authorization.mode", "AlwaysAllow"),
    ("readOnlyPort", "10255"),
];

pub(super) fn read(matches: &ArgMatches, warnings: &mut Vec<String>) -> Result<Layers, Error> {
    let mut layers = Layers::new(&TABLE);
    let main_file = path_flag(matches, "config");
    if let Some(file) = main_file {
        warnings.extend(read_file(&mut layers, file)?);
        default_eviction_thresholds(&mut layers);
        default_report_frequency(&mut layers);
    }
    if let Some(directory) = path_flag(matches, "config-dir") {
        for file in list_drop_ins(directory).map_err(Error::ListDropIns)? {
            warnings.extend(read_file(&mut layers, &file)?);
        }
    }
    layers.read_flags(matches)?;
    if main_file.is_none() {
        warnings.extend(stricter_defaults_warning(&layers));
    }
    Ok(layers)
}

fn path_flag<'a>(matches: &'a ArgMatches, flag: &str) -> Option<&'a Path> {
    let path = TABLE.find(flag)?.flag_values(matches)?.pop()?;
    (!path.is_empty()).then(|| Path::new(path))
}

/// Returns a warning for each unknown field. Inert fields are reported later, if they still differ from the default.
fn read_file(layers: &mut Layers, file: &Path) -> Result<Vec<String>, Error> {
    let unused = layers.read_file(file)?;
    let unknown = unused.iter().filter(|field| !field.is_known);
    Ok(unknown
        .map(|field| unknown_field_warning(file, field))
        .collect())
}

fn unknown_field_warning(file: &Path, field: &UnusedField) -> String {
    let prefix = field.prefix.as_str();
    let siblings = TABLE
        .fields()
        .filter_map(|(path, _)| path.strip_prefix(prefix)?.split('.').next());
    let suggestion = document::closest_name(&field.name, siblings)
        .map(|name| format!("; did you mean {prefix}{name}?"))
        .unwrap_or_default();
    let origin = Origin::Field {
        file: file.to_owned(),
        path: field.path(),
    };
    format!("{origin} is unknown{suggestion}")
}

/// Runs between the main file and the drop-ins. A drop-in therefore adds to the default thresholds only if the main
/// file names none, or sets `mergeDefaultEvictionSettings`.
fn default_eviction_thresholds(layers: &mut Layers) {
    let wants_merge = layers
        .given("mergeDefaultEvictionSettings")
        .is_some_and(|value| *value == true);
    if wants_merge {
        layers.merge_with_default("evictionHard");
    }
    if let Some(thresholds) = layers.value("evictionHard") {
        layers.set_default("evictionHard", thresholds);
    }
}

/// As upstream's `SetDefaults_KubeletConfiguration`, which sees only the main file. An update frequency from a drop-in
/// or a flag therefore leaves the report frequency alone.
fn default_report_frequency(layers: &mut Layers) {
    if let Some(frequency) = layers.given("nodeStatusUpdateFrequency").cloned() {
        layers.set_default("nodeStatusReportFrequency", frequency);
    }
}

fn stricter_defaults_warning(layers: &Layers) -> Option<String> {
    let flags: Vec<_> = UPSTREAM_DEFAULTS_WITHOUT_A_FILE
        .into_iter()
        .filter(|(key, _)| layers.given(key).is_none())
        .filter_map(|(key, value)| Some(format!("--{}={value}", TABLE.find(key)?.flag?)))
        .collect();
    (!flags.is_empty()).then(|| {
        format!(
            "with no --config, upstream's kubelet is open to anyone, and kubelet-rs is not. To have it open, pass {}",
            flags.join(" ")
        )
    })
}

/// The `*.conf` files in the directory and below it, in name order.
fn list_drop_ins(directory: &Path) -> Result<Vec<PathBuf>, walkdir::Error> {
    let mut files = Vec::new();
    for entry in walkdir::WalkDir::new(directory).sort_by_file_name() {
        let entry = entry?;
        let is_conf = entry.path().extension() == Some("conf".as_ref());
        if is_conf && !entry.file_type().is_dir() {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}
