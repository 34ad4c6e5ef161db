mod releases;
mod table;

use std::fs;
use std::time::Duration;

use clap::ArgMatches;
use serde_json::json;
use tempfile::TempDir;

use super::error::Error;
use super::{AuthorizationMode, CgroupDriver, Config, command};

const TYPE_META: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

fn matches(flags: &[&str]) -> ArgMatches {
    command()
        .try_get_matches_from(["kubelet"].iter().chain(flags))
        .unwrap()
}

fn load(flags: &[&str]) -> Result<Config, Error> {
    super::load(&matches(flags))
}

impl Config {
    /// The configuration that these flags give.
    pub(crate) fn for_test(flags: &[&str]) -> Self {
        load(flags).unwrap()
    }

    /// The configuration that these fields give in this release.
    pub(crate) fn for_test_in(release: &str, fields: &str) -> Self {
        load_in(release, fields).unwrap()
    }
}

fn load_in(release: &str, fields: &str) -> Result<Config, Error> {
    load_files(fields, &[], &["--emulated-version", release])
}

/// Loads a file, then drop-ins by their names, then flags.
fn load_files(file: &str, drop_ins: &[(&str, &str)], flags: &[&str]) -> Result<Config, Error> {
    let directory = TempDir::new().unwrap();
    let main = directory.path().join("config.yaml");
    let conf_d = directory.path().join("conf.d");
    fs::create_dir_all(conf_d.join("sub")).unwrap();
    fs::write(&main, format!("{TYPE_META}{file}")).unwrap();
    for (name, text) in drop_ins {
        fs::write(conf_d.join(name), format!("{TYPE_META}{text}")).unwrap();
    }
    load(
        &[
            &[
                "--config",
                main.to_str().unwrap(),
                "--config-dir",
                conf_d.to_str().unwrap(),
            ],
            flags,
        ]
        .concat(),
    )
}

#[test]
fn flags_win_over_drop_ins_which_win_over_the_file() {
    let file = "maxPods: 1\npodsPerCore: 1\nregistryBurst: 1\nclusterDNS: [1.1.1.1]\nkubeReserved: {cpu: 1, pid: 9}\n\
                systemReserved: {cpu: 1}\nfeatureGates: {A: true, B: true}";
    let drop_ins = [
        (
            "20.conf",
            "podsPerCore: 3\nkubeReserved: {memory: 1Gi, pid: null}",
        ),
        ("10.conf", "maxPods: 2\npodsPerCore: 2"),
        ("sub/00.conf", "clusterDNS: [2.2.2.2]"),
        ("30.yaml", "registryBurst: 2"),
    ];
    let flags = [
        "--max-pods=4",
        "--system-reserved=memory=1Mi",
        "--feature-gates=B=false",
    ];
    let config = load_files(file, &drop_ins, &flags).unwrap();
    assert_eq!(
        (config.max_pods, config.pods_per_core, config.registry_burst),
        (4, 3, 1)
    );
    assert_eq!(config.configz["clusterDNS"], json!(["2.2.2.2"]));
    assert_eq!(
        config.configz["kubeReserved"],
        json!({"cpu": "1", "memory": "1Gi"})
    );
    assert_eq!(config.configz["systemReserved"], json!({"memory": "1Mi"}));
    assert_eq!(
        config.configz["featureGates"],
        json!({"A": true, "B": false})
    );
}

#[test]
fn zero_values_in_a_file_mean_the_default_as_upstream() {
    let file = "runtimeRequestTimeout: 0s\nmaxPods: 0\ncgroupDriver: ''\nhealthzPort: 0\nresolvConf: ''\n\
                crashLoopBackOff: {}\nlogging: {flushFrequency: 0, options: {json: {infoBufferSize: '0'}}}";
    let config = load_files(file, &[], &[]).unwrap();
    assert_eq!(
        (config.runtime_request_timeout, config.max_pods),
        (Duration::from_secs(120), 110)
    );
    assert_eq!(
        (
            config.cgroup_driver,
            config.healthz_port,
            config.resolv_conf
        ),
        (CgroupDriver::Cgroupfs, 0, None)
    );
    assert_eq!(config.warnings, [""; 0]);
}

#[test]
fn image_verification_needs_its_gate_and_an_allowlist_of_names() {
    let load = |release: &str, policy: &str, pattern: &str| {
        let file = format!(
            "imagePullCredentialsVerificationPolicy: {policy}\npreloadedImagesVerificationAllowlist: ['{pattern}']"
        );
        load_files(&file, &[], &["--emulated-version", release]).map_err(|error| error.to_string())
    };
    let allowlisted = "NeverVerifyAllowlistedImages";
    for pattern in ["app", "example.com:5000/app", "example.com:5000/*"] {
        load("1.35", allowlisted, pattern).unwrap();
    }
    for pattern in ["app:1", "app@sha256:aa", "app*", "*/app", "/*", "a b"] {
        let error = load("1.35", allowlisted, pattern).unwrap_err();
        assert!(error.contains("without tag or digest"), "{error}");
    }
    for (release, policy, hint) in [
        ("1.34", allowlisted, "needs the feature gate"),
        ("1.35", "AlwaysVerify", "needs the policy"),
        ("1.35", "Sometimes", "Sometimes"),
    ] {
        let error = load(release, policy, "app").unwrap_err();
        assert!(error.contains(hint), "{error}");
    }
}

#[test]
fn anonymous_access_is_off_by_default_with_or_without_a_file() {
    let access = |config: &Config| {
        let is_open = config.authorization_mode == AuthorizationMode::AlwaysAllow;
        (config.anonymous_auth, is_open, config.read_only_port)
    };
    let without = load(&[]).unwrap();
    assert_eq!(
        access(&load_files("", &[], &[]).unwrap()),
        (false, false, 0)
    );
    assert_eq!(access(&without), (false, false, 0));

    let (_, flags) = without.warnings[0].split_once("pass ").unwrap();
    let opened = load(&flags.split(' ').collect::<Vec<_>>()).unwrap();
    assert_eq!(
        (access(&opened), opened.warnings.len()),
        ((true, true, 10255), 0)
    );
}

#[test]
fn some_defaults_depend_on_other_settings() {
    let config = load_files(
        "maxParallelImagePulls: 3\nnodeStatusUpdateFrequency: 4s",
        &[],
        &[],
    )
    .unwrap();
    assert_eq!(
        (
            config.serialize_image_pulls,
            config.node_status_report_frequency.as_secs()
        ),
        (false, 4)
    );
}

#[test]
fn an_update_frequency_outside_the_main_file_leaves_the_report_frequency_alone() {
    let flag = ["--node-status-update-frequency=10s"];
    let drop_in = [("a.conf", "nodeStatusUpdateFrequency: 10s")];
    for config in [
        load(&flag),
        load_files("", &[], &flag),
        load_files("", &drop_in, &[]),
    ] {
        assert_eq!(config.unwrap().node_status_report_frequency.as_secs(), 300);
    }
}

#[test]
fn headers_for_the_url_accumulate() {
    let flags = [
        "--manifest-url-header=a:1,b:x:y",
        "--manifest-url-header=a:2",
    ];
    assert_eq!(
        json!(load(&flags).unwrap().static_pod_url_header),
        json!({"a": ["1", "2"], "b": ["x:y"]})
    );
}

#[test]
fn given_eviction_thresholds_replace_the_defaults_unless_told_to_merge() {
    let count = |file: &str, drop_ins| load_files(file, drop_ins, &[]).unwrap().eviction_hard.len();
    let one = "evictionHard: {pid.available: 1%}\n";
    assert_eq!(
        (
            count("", &[]),
            count(one, &[]),
            count("evictionHard: {}", &[])
        ),
        (5, 1, 0)
    );
    assert_eq!(
        count(&format!("{one}mergeDefaultEvictionSettings: true"), &[]),
        6
    );
    assert_eq!(count("", &[("a.conf", one)]), 6);
}

#[test]
fn flags_are_spelt_as_in_go() {
    let line = "-v=4 --oom-score-adj -500 --fail-swap-on=F --seccomp-default --node-labels= --node-labels=a=1,b=2 \
                --hostname-override=Node-A --node-ip=10.0.0.1,fd00::1 --register-with-taints=a=b:NoSchedule,c:NoExecute \
                --eviction-hard=memory.available<1Gi --cloud-provider=external --max-pods=1 --max-pods=2";
    let config = load(&line.split(' ').collect::<Vec<_>>()).unwrap();
    assert_eq!(
        (config.verbosity, config.oom_score_adj, config.max_pods),
        (4, -500, 2)
    );
    assert!(!config.fail_swap_on && config.seccomp_default && config.external_cloud_provider);
    assert_eq!(
        (
            config.node_name.as_str(),
            config.node_ips.len(),
            config.node_labels.len()
        ),
        ("node-a", 2, 2)
    );
    assert_eq!(config.register_with_taints[0].value.as_deref(), Some("b"));
    assert_eq!(config.eviction_hard["memory.available"], "1Gi");
}

#[test]
fn a_relative_path_starts_at_its_file() {
    let path = load_files("staticPodPath: manifests", &[], &[])
        .unwrap()
        .static_pod_path
        .unwrap();
    assert!(
        path.starts_with(std::env::temp_dir()) && path.ends_with("manifests"),
        "{path:?}"
    );
}

#[test]
fn errors_name_the_file_the_field_and_the_cause() {
    let cases = [
        (
            "maxPods: many",
            "config.yaml: field maxPods: expected a whole number, found \"many\"",
        ),
        (
            "port: 70000",
            "config.yaml: field port: invalid value: integer `70000`",
        ),
        (
            "clusterDNS: [nowhere]",
            "config.yaml: field clusterDNS: invalid IP address",
        ),
        (
            "authorization: {mode: RBAC}",
            "config.yaml: field authorization.mode: unknown variant `RBAC`",
        ),
        (
            "syncFrequency: 5",
            "config.yaml: field syncFrequency: expected a duration",
        ),
        (
            "runOnce: true",
            "config.yaml: field runOnce: kubelet-rs cannot honour this",
        ),
        (
            "cpuManagerPolicyOptions: {align-by-socket: 'true'}",
            "field cpuManagerPolicyOptions: kubelet-rs does not have the alpha option align-by-socket",
        ),
        (
            "cpuManagerPolicyOptions: {full-pcpus-only: 'true'}",
            "field cpuManagerPolicyOptions: needs cpuManagerPolicy: static",
        ),
        (
            "reservedMemory: [{numaNode: 0, limits: {cpu: 1}}]",
            "field reservedMemory: cpu is neither memory nor",
        ),
        (
            "cgroupsPerQOS: false",
            "config.yaml: field cgroupsPerQOS: can be false only if enforceNodeAllocatable is empty",
        ),
        (
            "userNamespaces: {idsPerPod: 1000}",
            "field userNamespaces.idsPerPod: must be a multiple of 65536",
        ),
        (
            "reservedSystemCPUs: 3-1",
            "field reservedSystemCPUs: \"3-1\" is not a CPU or a range",
        ),
        (
            "memoryThrottlingFactor: 1.1",
            "field memoryThrottlingFactor: must be more than 0",
        ),
        (
            "memoryReservationPolicy: TieredReservation",
            "field memoryReservationPolicy: needs the feature gate MemoryQoS",
        ),
        (
            "qosReserved: {memory: 101%}",
            "field qosReserved: \"101%\" is not a whole percentage",
        ),
        (
            "qosReserved: {cpu: 1%}",
            "field qosReserved: unknown field `cpu`",
        ),
        (
            "defaultPodSysctls: {net.core.somaxconn: 1}",
            "field defaultPodSysctls: needs the feature gate DefaultPodSysctls",
        ),
        (
            "defaultPodSysctls: {vm.swappiness: 1}",
            "field defaultPodSysctls: \"vm.swappiness\" belongs to no namespace",
        ),
        (
            "defaultPodSysctls: {net.*: 1}",
            "field defaultPodSysctls: \"net.*\" is not the name of a sysctl",
        ),
        (
            "defaultPodSysctls: {kernel.sem: 1, kernel/sem: 1}",
            "field defaultPodSysctls: \"kernel/sem\" is given twice",
        ),
        (
            "staticPodURL: /etc/pods",
            "field staticPodURL: must be an http or https URL",
        ),
        (
            "featureGates: {RuntimeClassInImageCriApi: true}",
            "field featureGates: kubelet-rs cannot honour RuntimeClassInImageCriApi=true",
        ),
        (
            "evictionSoft: {memory.available: 1Gi}",
            "field evictionSoft: memory.available needs a period",
        ),
        (
            "evictionHard: {memory.available: 1GB}",
            "field evictionHard: \"1GB\" is neither a quantity nor",
        ),
        (
            "kind: Pod",
            "config.yaml: field kind: must be KubeletConfiguration",
        ),
    ];
    for (file, expected) in cases {
        let error = load_files(file, &[], &[]).unwrap_err().to_string();
        assert!(error.contains(expected), "{file}: {error}");
    }
}

#[test]
fn errors_name_the_flag() {
    let flags = [
        "--node-ip=1.1.1.1,2.2.2.2",
        "--node-labels=node-role.kubernetes.io/x=",
        "--root-dir=",
        "--exit-on-lock-contention=true",
        "--system-cgroups=/",
        "--port=x",
    ];
    for flag in flags {
        let error = load(&[flag]).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("{}: ", flag.split('=').next().unwrap())),
            "{error}"
        );
    }
}

#[test]
fn unknown_and_inert_fields_cause_warnings() {
    let file = "maxPod: 3\nauthentication: {anonymus: {enabled: true}}\nsyncFrequency: 60s\nhairpinMode: none";
    let warnings = load_files(file, &[], &[]).unwrap().warnings;
    let ends = [
        "did you mean authentication.anonymous?",
        "did you mean maxPods?",
        "sets up hairpin traffic.",
    ];
    assert_eq!(warnings.len(), ends.len(), "{warnings:?}");
    assert!(
        ends.iter()
            .all(|end| warnings.iter().any(|warning| warning.ends_with(end))),
        "{warnings:?}"
    );
}
