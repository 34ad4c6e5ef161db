//! Derives frontends from Services and EndpointSlices in API form, and compares them as lines of text.

use component::document::merge;
use component::features::{Features, Gate};
use serde_json::{Value, json};

use super::*;
use crate::model::{EndpointSlice, IpFamily, Service};

pub(crate) fn local_node() -> LocalNode {
    let node_ips = vec!["192.168.0.1".parse().unwrap()];
    LocalNode {
        families: IpFamily::ALL.into(),
        zone: Some("north".into()),
        node_ips,
        ..LocalNode::default()
    }
}

/// A `status` key in `spec` becomes the Service's status.
fn try_service(name: &str, mut spec: Value) -> Option<Service> {
    let mut object = json!({
        "metadata": {"namespace": "n", "name": name},
        "spec": {"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80}]},
    });
    let status = spec["status"].take();
    merge(&mut object, json!({"spec": spec, "status": status}));
    Service::from_api(serde_json::from_value(object).unwrap())
}

pub(crate) fn service(name: &str, spec: Value) -> Service {
    try_service(name, spec).unwrap()
}

fn slice(ports: Value, endpoints: &[&str]) -> EndpointSlice {
    let metadata = json!({"namespace": "n", "labels": {"kubernetes.io/service-name": "s"}});
    let endpoints: Vec<_> = endpoints.iter().map(|words| endpoint(words)).collect();
    let object = json!({"metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints});
    EndpointSlice::from_api(serde_json::from_value(object).unwrap(), "here").unwrap()
}

/// The description is an IPv6 address or the last octet of 10.0.0.x, followed by words for the endpoint's properties.
fn endpoint(description: &str) -> Value {
    let mut words = description.split(' ');
    let address = words.next().map(|word| {
        if word.contains(':') {
            word.into()
        } else {
            format!("10.0.0.{word}")
        }
    });
    let mut endpoint = json!({"addresses": [address, "10.9.9.9"], "nodeName": "there"});
    for word in words {
        let patch = match word.split_once('=').unwrap_or((word, "")) {
            ("here", _) => json!({"nodeName": "here"}),
            ("unready", _) => json!({"conditions": {"ready": false, "serving": false}}),
            ("draining", _) => {
                json!({"conditions": {"ready": false, "serving": true, "terminating": true}})
            }
            ("zone", name) => json!({"hints": {"forZones": [{"name": name}]}}),
            ("node", name) => json!({"hints": {"forNodes": [{"name": name}]}}),
            _ => panic!("{word} describes no endpoint"),
        };
        merge(&mut endpoint, patch);
    }
    endpoint
}

fn frontends(spec: Value, endpoints: &[&str]) -> Vec<Frontend> {
    derive(
        &service("s", spec),
        &[&slice(json!([{"port": 8080}]), endpoints)],
        &local_node(),
    )
}

fn describe(target: &Target) -> String {
    let short = |backend: &Backend| {
        backend
            .socket_addr()
            .to_string()
            .replace("10.0.0.", "")
            .replace(":8080", "")
    };
    match target {
        Target::Backends(backends) => backends.iter().map(short).collect::<Vec<_>>().join(" "),
        other => format!("{other:?}"),
    }
}

fn lines(frontends: &[Frontend]) -> Vec<String> {
    let line = |frontend: &Frontend| {
        let external = frontend
            .external_target
            .as_ref()
            .map(|target| format!(", outside {}", describe(target)))
            .unwrap_or_default();
        format!(
            "{:?} {} to {}{external}",
            frontend.kind,
            frontend.address,
            describe(&frontend.target)
        )
    };
    frontends.iter().map(line).collect()
}

#[test]
fn chooses_endpoints_by_readiness_policy_and_hints() {
    let cases: [(&str, &[&str], &str); 15] = [
        ("Cluster", &[], "Reject"),
        ("Cluster", &["1 unready"], "Reject"),
        (
            "Cluster",
            &["2", "1", "2 here", "3 draining", "4 unready"],
            "1 2",
        ),
        ("Cluster", &["1 draining", "2 unready"], "1"),
        (
            "Cluster",
            &["1 zone=north", "2 zone=south", "3 unready"],
            "1",
        ),
        ("Cluster", &["1 zone=north", "2"], "1 2"),
        ("Cluster", &["1 zone=east", "2 zone=south"], "1 2"),
        ("Cluster", &["1 zone=north draining", "2 zone=south"], "2"),
        (
            "Cluster",
            &["1 zone=north node=there", "2 zone=south node=here"],
            "2",
        ),
        (
            "Cluster",
            &["1 zone=north node=there", "2 zone=south node=there"],
            "1",
        ),
        ("Cluster", &["1 zone=north", "2 zone=south node=here"], "1"),
        ("Local", &["1 here zone=south", "2 zone=north"], "1"),
        ("Local", &["1 here draining", "2"], "1"),
        ("Local", &["1 here unready", "2 draining"], "Drop"),
        ("Local", &["1 here unready"], "Reject"),
    ];
    for (policy, endpoints, expected) in cases {
        let derived = frontends(json!({"internalTrafficPolicy": policy}), endpoints);
        assert_eq!(
            describe(&derived[0].target),
            expected,
            "{policy} {endpoints:?}"
        );
    }
}

#[test]
fn a_local_load_balancer_has_every_kind_of_frontend() {
    let ingress = json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}, {"hostname": "lb.example"}]);
    let spec = json!({
        "ports": [{"port": 80, "nodePort": 30080}], "externalIPs": ["192.0.2.1", "192.0.2.3", "2001:db8::1"],
        "externalTrafficPolicy": "Local", "healthCheckNodePort": 30081, "status": {"loadBalancer": {"ingress": ingress}},
    });
    let expected = [
        "NodePort 0.0.0.0:30080/tcp to 2, outside 1",
        "HealthCheck 0.0.0.0:30081/tcp to Drop",
        "ClusterIp 10.96.0.1:80/tcp to 2",
        "LoadBalancer 192.0.2.1:80/tcp to 2, outside 1",
        "ExternalIp 192.0.2.3:80/tcp to 2, outside 1",
    ];
    assert_eq!(lines(&frontends(spec, &["1 here draining", "2"])), expected);
}

#[test]
fn source_ranges_apply_only_to_load_balancer_ips_and_allow_the_node() {
    let source_ranges = |ranges: Value| -> Vec<String> {
        let status = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
        let spec = json!({"externalIPs": ["192.0.2.3"], "loadBalancerSourceRanges": ranges, "status": status});
        frontends(spec, &["1"])
            .iter()
            .map(|frontend| format!("{:?}", frontend.source_ranges))
            .collect()
    };
    assert_eq!(
        source_ranges(json!([" 10.0.0.0/8", "::/0"])),
        ["[]", "[10.0.0.0/8]", "[]"]
    );
    assert_eq!(
        source_ranges(json!(["192.168.0.0/16"]))[1],
        "[192.0.2.1/32, 192.168.0.0/16]"
    );
    assert_eq!(source_ranges(json!(["10.0.0.0/8", "0.0.0.0/0"]))[1], "[]");
    assert_eq!(
        source_ranges(json!(["nonsense"])).len(),
        2,
        "the balancer must not be open to all"
    );
}

#[test]
fn ports_match_by_name_and_protocol_within_each_slice_and_family() {
    let ports = json!([{"name": "a", "port": 80}, {"name": "b", "port": 80, "protocol": "UDP"}]);
    let service = service(
        "s",
        json!({"clusterIPs": ["10.96.0.1", "fd00::1"], "ports": ports}),
    );
    let slices = [
        &slice(
            json!([{"name": "a", "port": 81}, {"name": "b", "port": 82}]),
            &["1"],
        ),
        &slice(json!([{"name": "a", "port": 83}]), &["2"]),
        &slice(
            json!([{"name": "b", "port": 84, "protocol": "UDP"}]),
            &["fd01::1"],
        ),
    ];
    let expected = [
        "ClusterIp 10.96.0.1:80/tcp to 1:81 2:83",
        "ClusterIp 10.96.0.1:80/udp to Reject",
        "ClusterIp [fd00::1]:80/tcp to Reject",
        "ClusterIp [fd00::1]:80/udp to [fd01::1]:84",
    ];
    assert_eq!(lines(&derive(&service, &slices, &local_node())), expected);
}

#[test]
fn headless_and_external_name_services_are_ignored() {
    assert_eq!(try_service("s", json!({"clusterIPs": ["None"]})), None);
    assert_eq!(try_service("s", json!({"type": "ExternalName"})), None);
}

#[test]
fn a_cluster_ip_wins_over_an_external_ip_until_its_service_is_deleted() {
    let owner = service("owner", json!({}));
    let claimant = service(
        "claimant",
        json!({"clusterIPs": ["10.96.0.2"], "externalIPs": ["10.96.0.1"]}),
    );
    let mut table = FrontendTable::default();
    for service in [&claimant, &owner] {
        table.set(&service.reference.name, derive(service, &[], &local_node()));
    }
    let new_kinds = |changes: Vec<FrontendChange>| -> Vec<_> {
        changes
            .into_iter()
            .map(|change| change.new.unwrap().kind)
            .collect()
    };
    assert_eq!(
        new_kinds(table.take_changes()),
        [FrontendKind::ClusterIp; 2]
    );
    assert_eq!(
        table
            .conflicts()
            .map(|(loser, _)| &loser.service)
            .collect::<Vec<_>>(),
        [&claimant.reference]
    );
    table.set(
        &claimant.reference.name,
        derive(&claimant, &[], &local_node()),
    );
    assert!(table.take_changes().is_empty());
    table.set(&owner.reference.name, Vec::new());
    assert_eq!(new_kinds(table.take_changes()), [FrontendKind::ExternalIp]);
    assert_eq!(table.conflicts().count(), 0);
}

#[test]
fn gates_turn_off_node_hints_and_external_ips() {
    let service = service("s", json!({"externalIPs": ["192.0.2.1"]}));
    let endpoints = ["1 node=here zone=south", "2 node=there zone=north"];
    let slice = slice(json!([{"port": 80}]), &endpoints);
    let summary = |features| {
        let frontends = derive(
            &service,
            &[&slice],
            &LocalNode {
                features,
                ..local_node()
            },
        );
        let backends = frontends[0].target.backends();
        assert_eq!(backends.len(), 1);
        (frontends.len(), backends[0].ip.to_string())
    };
    let without = |gate| summary(Features::default().with(gate, false));
    assert_eq!(summary(Features::default()), (2, "10.0.0.1".into()));
    assert_eq!(
        without(Gate::PreferSameTrafficDistribution),
        (2, "10.0.0.2".into())
    );
    assert_eq!(
        without(Gate::AllowServiceExternalIPs),
        (1, "10.0.0.1".into())
    );
}

#[test]
fn a_slice_may_have_no_list_of_endpoints() {
    let metadata = json!({"namespace": "n", "labels": {"kubernetes.io/service-name": "s"}});
    let absent = json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 80}]});
    let mut null = absent.clone();
    null["endpoints"] = Value::Null;
    for object in [absent, null] {
        let slice = EndpointSlice::from_api(serde_json::from_value(object).unwrap(), "here");
        let frontends = derive(&service("s", json!({})), &[&slice.unwrap()], &local_node());
        assert_eq!(frontends[0].target, Target::Reject);
    }
}
