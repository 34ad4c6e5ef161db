use std::ffi::OsString;
use std::time::Duration;

use component::config::Layers;
use component::features::{Gate, Release};

use super::error::Error;
use super::flags::TABLE;
use super::*;
use crate::model::{Algorithm, Node};

const TYPE_META: &str =
    "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn parse(flags: &str, file: Option<&str>) -> Result<(Config, Vec<String>), Error> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("proxy.yaml");
    let mut arguments: Vec<OsString> = format!("proxy-rs {flags}")
        .split_whitespace()
        .map(Into::into)
        .collect();
    if let Some(text) = file {
        std::fs::write(&path, text).unwrap();
        arguments.extend(["--config".into(), path.into()]);
    }
    match Invocation::from_matches(command().get_matches_from(arguments))? {
        Invocation {
            action: Action::Run(config),
            warnings,
            ..
        } => Ok((config, warnings)),
        _ => panic!("{flags} does not run the proxy"),
    }
}

#[test]
fn kubeadms_empty_fields_mean_the_defaults_and_cause_no_warning() {
    let fields = "bindAddress: 0.0.0.0\nclientConnection: {burst: 0, contentType: '', qps: 0}\nconfigSyncPeriod: 0s\n\
        conntrack: {maxPerCore: null, tcpCloseWaitTimeout: null, udpTimeout: 0s}\nhealthzBindAddress: ''\nmode: ''\n\
        iptables: {masqueradeBit: null, syncPeriod: 0s}\nipvs: {excludeCIDRs: null, strictARP: false}\n\
        logging: {flushFrequency: 0, options: {json: {infoBufferSize: '0'}}}\nnodePortAddresses: null\n";
    let (config, warnings) = parse(
        "--hostname-override=NODE",
        Some(&format!("{TYPE_META}{fields}")),
    )
    .unwrap();
    assert_eq!(
        (config.mode, &*config.node_name, config.sync_period),
        (ProxyMode::Iptables, "node", Duration::from_secs(30))
    );
    assert_eq!(
        (
            config.healthz_bind_address.unwrap().port(),
            config.conntrack.max_per_core
        ),
        (10256, 32768)
    );
    assert_eq!(
        (config.network(&Node::default()).masquerade_mark, warnings),
        (0x4000, Vec::new())
    );
}

#[test]
fn with_a_file_most_flags_are_ignored_with_a_warning() {
    let file = format!("{TYPE_META}mode: ebpf\nclusterCidr: 10.0.0.0/8\nenableProfiling: true\n");
    let (config, warnings) = parse("--proxy-mode=nftables", Some(&file)).unwrap();
    assert_eq!(config.mode, ProxyMode::Ebpf);
    let expected = [
        "--proxy-mode has no effect beside --config",
        "the field clusterCidr is unknown; did you mean clusterCIDR?",
        "the field enableProfiling has no effect",
    ];
    assert_eq!(warnings, expected);
}

#[test]
fn flags_are_spelt_as_in_go() {
    let flags = "--proxy-mode nftables -v 2 --masquerade-all --iptables-sync-period=1m --oom-score-adj -5 \
        --nodeport-addresses=10.0.0.0/8 --nodeport-addresses=fd00::/8 --metrics-bind-address=";
    let (config, _) = parse(flags, None).unwrap();
    assert_eq!(
        (
            config.sync_period.as_secs(),
            config.oom_score_adj,
            config.metrics_bind_address
        ),
        (60, -5, None)
    );
    assert!(config.local_node(&Node::default()).masquerade_all);
    assert_eq!(
        format!("{:?}", config.network(&Node::default()).node_port_cidrs),
        "[10.0.0.0/8, fd00::/8]"
    );
}

#[test]
fn each_mode_has_its_own_node_port_addresses() {
    let node = Node {
        node_ips: vec!["192.0.2.1".parse().unwrap()],
        ..Node::default()
    };
    let cases = [
        ("--proxy-mode=nftables", "[192.0.2.1/32, ::/0]", false),
        (
            "--proxy-mode=nftables --bind-address=127.0.0.1",
            "[0.0.0.0/0, ::/0]",
            false,
        ),
        ("--proxy-mode=ipvs", "[0.0.0.0/0, ::/0]", false),
        (
            "--proxy-mode=nftables --nodeport-addresses=0.0.0.0/0",
            "[0.0.0.0/0, ::/0]",
            false,
        ),
        ("--proxy-mode=ebpf", "[0.0.0.0/0, ::/0]", true),
        (
            "--iptables-localhost-nodeports=false",
            "[0.0.0.0/0, ::/0]",
            false,
        ),
        (
            "--nodeport-addresses=primary --bind-address=192.0.2.9",
            "[192.0.2.9/32, ::/0]",
            false,
        ),
        (
            "--nodeport-addresses=localhost",
            "[127.0.0.0/8, ::1/128]",
            true,
        ),
        (
            "--proxy-mode=ebpf --nodeport-addresses=primary,localhost",
            "[127.0.0.0/8, 192.0.2.1/32, ::1/128]",
            true,
        ),
        (
            "--proxy-mode=ipvs --nodeport-addresses=10.0.0.0/8,primary",
            "[10.0.0.0/8, 192.0.2.1/32, ::/0]",
            false,
        ),
        (
            "--proxy-mode=nftables --nodeport-addresses=all",
            "[0.0.0.0/0, ::/0]",
            false,
        ),
        (
            "--nodeport-addresses=primary,all",
            "[0.0.0.0/0, ::/0]",
            true,
        ),
    ];
    for (flags, cidrs, loopback) in cases {
        let network = parse(flags, None).unwrap().0.network(&node);
        assert_eq!(
            (
                &*format!("{:?}", network.node_port_cidrs),
                network.localhost_node_ports
            ),
            (cidrs, loopback),
            "{flags}"
        );
    }
}

#[test]
fn ipvs_mode_reads_the_sections_that_kube_proxys_does() {
    let fields = "mode: ipvs\nipvs: {syncPeriod: 7s, strictARP: true, udpTimeout: 1s}\niptables: {syncPeriod: 8s, masqueradeBit: 3}";
    let (config, warnings) = parse("", Some(&format!("{TYPE_META}{fields}"))).unwrap();
    assert_eq!(config.sync_period.as_secs(), 7);
    assert_eq!(config.network(&Node::default()).masquerade_mark, 8);
    assert!(config.strict_arp);
    assert_eq!(warnings, ["the field ipvs.udpTimeout has no effect"]);
}

#[test]
fn the_ipvs_scheduler_chooses_the_default_algorithm() {
    let cases = [
        ("", Algorithm::Random, 0),
        ("--proxy-mode=ipvs", Algorithm::RoundRobin, 0),
        (
            "--proxy-mode=ipvs --ipvs-scheduler=wrr",
            Algorithm::RoundRobin,
            0,
        ),
        (
            "--proxy-mode=ipvs --ipvs-scheduler=sh",
            Algorithm::SourceHash,
            0,
        ),
        (
            "--proxy-mode=ebpf --ipvs-scheduler=mh",
            Algorithm::SourceHash,
            0,
        ),
        (
            "--proxy-mode=ipvs --ipvs-scheduler=lc",
            Algorithm::RoundRobin,
            1,
        ),
    ];
    for (flags, algorithm, warning_count) in cases {
        let (config, warnings) = parse(flags, None).unwrap();
        assert_eq!(config.default_algorithm, algorithm, "{flags}");
        assert_eq!(warnings.len(), warning_count, "{warnings:?}");
    }
}

#[test]
fn the_servers_addresses_are_read_as_kube_proxy_reads_them() {
    let cases = [
        ("--bind-address=::", Some("[::1]:10249")),
        ("--metrics-bind-address=010.0.0.1:1", Some("10.0.0.1:1")),
        ("--metrics-bind-address=[::1]:1", Some("[::1]:1")),
        (
            "--metrics-bind-address=10.0.0.1 --metrics-port=2",
            Some("10.0.0.1:2"),
        ),
        (
            "--metrics-bind-address=10.0.0.1:1 --metrics-port=2",
            Some("10.0.0.1:1"),
        ),
        ("--metrics-port=0", None),
    ];
    for (flags, expected) in cases {
        let address = parse(flags, None).unwrap().0.metrics_bind_address;
        assert_eq!(
            address.map(|address| address.to_string()).as_deref(),
            expected,
            "{flags}"
        );
    }
}

#[test]
fn the_cluster_cidr_is_not_checked_if_it_is_not_used() {
    parse(
        "--detect-local-mode=NodeCIDR --cluster-cidr=10.0.0.0/8,11.0.0.0/8",
        None,
    )
    .unwrap();
}

#[test]
fn errors_name_the_file_the_field_and_the_cause() {
    let cases = [
        ("mode: userspace", "field mode: \"userspace\" is none of"),
        (
            "metricsBindAddress: 127.0.0.1:0",
            "field metricsBindAddress",
        ),
        (
            "mode: ipvs\nipvs: {excludeCIDRs: [x]}",
            "field ipvs.excludeCIDRs",
        ),
        (
            "clusterCIDR: 10.0.0.0",
            "field clusterCIDR: \"10.0.0.0\" is not a range",
        ),
        (
            "clusterCIDR: 10.0.0.0/8,11.0.0.0/8",
            "field clusterCIDR: it may have only one",
        ),
        (
            "iptables: {syncPeriod: 30}",
            "field iptables.syncPeriod: invalid type",
        ),
        (
            "iptables: {masqueradeBit: 32}",
            "field iptables.masqueradeBit: it must be from 0 to 31",
        ),
        (
            "detectLocalMode: BridgeInterface",
            "field detectLocal.bridgeInterface",
        ),
        (
            "healthzBindAddress: localhost:1",
            "field healthzBindAddress",
        ),
        (
            "kind: KubeletConfiguration",
            "field kind: it is \"KubeletConfiguration\"",
        ),
    ];
    for (line, expected) in cases {
        let error = parse("", Some(&format!("{TYPE_META}{line}")))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&format!("proxy.yaml: {expected}")),
            "{error}"
        );
    }
    assert!(
        parse("", Some("[1]"))
            .unwrap_err()
            .to_string()
            .contains("field apiVersion")
    );
}

#[test]
fn the_defaults_in_the_table_are_those_that_apply() {
    let config = |flags: &str| format!("{:?}", parse(flags, None).unwrap().0);
    for setting in &TABLE.settings {
        if let Some((flag, default)) = setting.flag.zip(setting.default) {
            assert_eq!(config(&format!("--{flag}={default}")), config(""), "{flag}");
        }
    }
}

#[test]
fn the_hostname_flag_overrides_the_file_unless_it_is_empty() {
    let file = format!("{TYPE_META}hostnameOverride: file");
    let node_name = |flags| parse(flags, Some(&file)).unwrap().0.node_name;
    assert_eq!(node_name("--hostname-override=flag"), "flag");
    assert_eq!(node_name("--hostname-override="), "file");
}

#[test]
fn unsupported_and_invalid_flags_are_named() {
    let (_, warnings) = parse("--profiling", None).unwrap();
    assert_eq!(
        warnings,
        ["--profiling has no effect: there is no Go profiler"]
    );
    for (flags, expected) in [
        (
            "--write-config-to=x",
            "--write-config-to is not supported: use",
        ),
        (
            "--ebpf-max-backends=0",
            "--ebpf-max-backends must be at least 1",
        ),
        (
            "--proxy-mode=userspace",
            "the flags are wrong in the field mode: ",
        ),
        (
            "--proxy-mode=ipvs --feature-gates=KubeProxyIPVS=false",
            "the flags are wrong in the field mode: ipvs needs",
        ),
        (
            "--emulated-version=1.35 --feature-gates=PreferSameTrafficDistribution=false",
            "the flags are wrong in the field featureGates: ",
        ),
        (
            "--nodeport-addresses=local",
            "the flags are wrong in the field nodePortAddresses: ",
        ),
        ("--emulated-version=1.38", "--emulated-version is wrong"),
    ] {
        let error = parse(flags, None).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn the_release_and_the_files_gates_give_the_features() {
    let file = format!(
        "{TYPE_META}featureGates: {{ComponentFlagz: false, EnvFiles: true}}\nmode: nftables\nnodePortAddresses: [localhost]"
    );
    let (config, warnings) = parse("--emulated-version=1.36", Some(&file)).unwrap();
    assert!(config.features.enabled(Gate::ComponentStatusz));
    assert!(!config.features.enabled(Gate::ComponentFlagz));
    let expected = [
        "the feature gate EnvFiles has no effect",
        "node ports on localhost need the mode iptables or ebpf, and localhostNodePorts",
    ];
    assert_eq!(warnings, expected);
}

#[test]
fn the_variable_gives_the_release_unless_the_flag_does() {
    let mut flags = Layers::new(&TABLE);
    let release = |flags: &Layers, variable| features::release(flags, variable).ok();
    assert_eq!(release(&flags, None), Some(Release::V1_34));
    assert_eq!(release(&flags, Some("1.36")), Some(Release::V1_36));
    assert_eq!(release(&flags, Some("1.99")), Some(Release::NEWEST));
    assert_eq!(release(&flags, Some("new")), None);
    flags.set_default("emulated-version", "1.35".into());
    assert_eq!(release(&flags, Some("1.36")), Some(Release::V1_35));
}
