//! What the emulated release changes in the configuration.

use super::{load, load_files, load_in};
use crate::config::{Config, version_skew};

#[test]
fn the_emulated_release_gives_the_defaults_and_must_be_known() {
    let fails_on_cgroup_v1 = |flags: &[&str]| load(flags).unwrap().fail_cgroup_v1;
    assert!(!fails_on_cgroup_v1(&[]) && fails_on_cgroup_v1(&["--emulated-version=1.35"]));
    assert!(!fails_on_cgroup_v1(&[
        "--emulated-version=1.35",
        "--fail-cgroupv1=false"
    ]));
    let error = load(&["--emulated-version=1.38"]).unwrap_err().to_string();
    assert!(
        error.starts_with("--emulated-version") && error.ends_with("1.34 to 1.37"),
        "{error}"
    );
}

#[test]
fn a_newer_releases_configuration_starts_while_the_api_server_holds_it_back() {
    let root = tempfile::tempdir().unwrap();
    version_skew::record(root.path(), 34).unwrap();
    let root_dir = format!("--root-dir={}", root.path().display());
    let fields = "crashLoopBackOff: {maxContainerRestartPeriod: 5s}\nimagePullCredentialsVerificationPolicy: AlwaysVerify";
    let config = load_files(fields, &[], &["--emulated-version=1.36", &root_dir]).unwrap();
    assert_eq!(config.features.release.minor(), 34);
    assert!(!config.fail_cgroup_v1);
    assert!(
        config
            .features
            .enabled(component::features::Gate::KubeletEnsureSecretPulledImages)
    );
}

#[test]
fn from_1_35_the_longest_back_off_is_a_setting_with_no_gate() {
    let fields = "crashLoopBackOff: {maxContainerRestartPeriod: 5s}";
    let error = load_files(fields, &[], &[]).unwrap_err().to_string();
    assert!(
        error.ends_with("needs the feature gate KubeletCrashLoopBackOffMax"),
        "{error}"
    );
    let config = Config::for_test_in("1.35", fields);
    assert_eq!(config.max_container_restart_period.as_secs(), 5);
}

#[test]
fn a_throttling_factor_needs_its_gate_only_from_1_37() {
    let load = |release, factor: f64| {
        let fields =
            format!("featureGates: {{MemoryQoS: false}}\nmemoryThrottlingFactor: {factor}");
        load_in(release, &fields)
    };
    assert!(load("1.36", 0.5).is_ok());
    assert!(load("1.37", 0.9).is_ok());
    let error = load("1.37", 0.5).unwrap_err().to_string();
    assert!(
        error.ends_with("needs the feature gate MemoryQoS"),
        "{error}"
    );
}

#[test]
fn a_negative_minimum_image_age_is_an_error_from_1_36() {
    let file = "imageMinimumGCAge: -1s";
    assert!(load_in("1.35", file).is_ok());
    let error = load_in("1.36", file).unwrap_err().to_string();
    assert!(
        error.ends_with("imageMinimumGCAge: must not be negative"),
        "{error}"
    );
}
