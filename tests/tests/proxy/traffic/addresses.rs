//! Each kind of address, and the source that a backend sees.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};

use blackbox::{View, api, eventually, holds_for, json, seconds, upstream_proxy_fails};

use crate::support::Client::Outside;
use crate::support::Family::{self, V4};
use crate::support::{Mode, Rig, Service, metric};

pub fn cluster_ips_spread_and_masquerade_only_strangers(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let both = [&rig.near_server, &rig.far_server];
        let service = Service::serving(&rig.test, family, "", &both);
        let address = service.address();
        rig.pod.client.until_served_by(address, &both);
        rig.host.client.until_served_by(address, &both);
        assert_eq!(
            rig.pod
                .client
                .connect(address)
                .and_then(|stream| stream.peer_addr())
                .ok(),
            Some(address)
        );

        service.serve_from(&[&rig.far_server]);
        assert_eq!(
            rig.pod.client.seen_by(address, &rig.far_server),
            rig.pod.ip(family)
        );
        assert_eq!(
            rig.host.client.seen_by(address, &rig.far_server),
            family.node_ip(&rig.near)
        );
        let ip = address.ip().to_string();
        let node = family.node_ip(&rig.near).to_string();
        blackbox::lab::script(&["run", "ip", "route", "add", &ip, "via", &node]).ok();
        let seen = Outside.seen_by(address, &rig.far_server);
        blackbox::lab::script(&["run", "ip", "route", "del", &ip]).ok();
        assert_eq!(seen, family.node_ip(&rig.near));
    }
}

pub fn external_addresses_masquerade_everyone(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let external = SocketAddr::new(rig.external_ip(family), 80);
        let fields = format!("type: LoadBalancer, externalIPs: ['{}']", external.ip());
        let service = Service::serving(&rig.test, family, &fields, &[&rig.far_server]);
        let balancer = service.set_balancer(rig.external_ip(family), "VIP");
        for address in [service.node_port(&rig.near), external, balancer] {
            for client in [&Outside, &rig.pod.client, &rig.host.client] {
                assert_eq!(
                    client.seen_by(address, &rig.far_server),
                    family.node_ip(&rig.near),
                    "{client:?} to {address}"
                );
            }
        }
        Outside.until_served_by(service.node_port(&rig.far), &[&rig.far_server]);
        service.set_balancer(balancer.ip(), "Proxy");
        eventually("no rule for a balancer that proxies", || {
            rig.pod.client.connect(balancer).is_err()
        });
    }
}

pub fn source_ranges_guard_only_the_balancer(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let only = |ip| {
            format!(
                "loadBalancerSourceRanges: [' {ip}/{}']",
                family.choose(32, 128)
            )
        };
        let fields = format!("type: LoadBalancer, {}", only(family.outside_ip()));
        let service = Service::serving(&rig.test, family, &fields, &[&rig.far_server]);
        let balancer = service.set_balancer(rig.external_ip(family), "VIP");
        Outside.until_served_by(balancer, &[&rig.far_server]);
        assert!(rig.pod.client.fails_with(balancer, ErrorKind::TimedOut));

        service.patch(&only(rig.pod.ip(family)));
        rig.pod.client.until_served_by(balancer, &[&rig.far_server]);
        Outside.until_dropped(balancer);
        Outside.until_served_by(service.node_port(&rig.near), &[&rig.far_server]);
    }
}

pub fn an_empty_service_refuses_on_every_address(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let service =
            Service::serving(&rig.test, family, "type: LoadBalancer", &[&rig.near_server]);
        let balancer = service.set_balancer(rig.external_ip(family), "VIP");
        Outside.until_served_by(balancer, &[&rig.near_server]);
        service.set_endpoints(&[(
            &rig.near_server,
            "conditions: {ready: false, serving: false}",
        )]);
        for client in [&rig.pod.client, &rig.host.client] {
            client.until_refused(service.address());
        }
        upstream_proxy_fails(
            "it refuses by ICMP, which takes a retransmission and has a rate limit",
            || {
                assert!((0..50).all(|_| {
                    rig.pod
                        .client
                        .fails_with(service.address(), ErrorKind::ConnectionRefused)
                }));
            },
        );
        Outside.until_refused(balancer);
        Outside.until_refused(service.node_port(&rig.near));
        let flow = rig.pod.client.flow(service.address());
        eventually("UDP to be refused", || {
            flow.exchange(20)
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
    }
}

pub fn a_pod_reaches_itself(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let fields = "type: NodePort, externalTrafficPolicy: Local";
        let service = Service::serving(&rig.test, family, fields, &[&rig.pod]);
        rig.pod
            .client
            .until_served_by(service.address(), &[&rig.pod]);
        rig.pod
            .client
            .flow(service.address())
            .until_served_by(&rig.pod);
        assert_eq!(
            rig.pod
                .client
                .seen_by(service.node_port(&rig.near), &rig.pod),
            family.gateway(&rig.near)
        );
        assert_eq!(
            rig.near_server.client.seen_by(service.address(), &rig.pod),
            rig.near_server.ip(family)
        );
    }
}

pub fn loopback_node_ports_follow_the_mode(mode: Mode) {
    let rig = Rig::shared(mode);
    for affinity in ["None", "ClientIP"] {
        let fields = format!("type: NodePort, sessionAffinity: {affinity}");
        let service = Service::serving(&rig.test, V4, &fields, &[&rig.far_server]);
        rig.host
            .client
            .until_served_by(service.node_port(&rig.near), &[&rig.far_server]);
        let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, service.node_port(&rig.near).port()));
        if mode == Mode::Nftables {
            assert!(
                rig.host
                    .client
                    .fails_with(loopback, ErrorKind::ConnectionRefused)
            );
        } else {
            rig.host
                .client
                .until_served_by(loopback, &[&rig.far_server]);
        }
        assert!(
            rig.pod
                .client
                .fails_with(loopback, ErrorKind::ConnectionRefused)
        );
    }
    let route_localnet = rig.near.sh("sysctl -n net.ipv4.conf.all.route_localnet");
    assert_eq!(route_localnet == "1", mode.section() == "iptables");
}

pub fn a_dual_stack_service_serves_each_family_from_its_own_slices(mode: Mode) {
    let rig = Rig::shared(mode);
    let mut service = Service::new(
        &rig.test,
        V4,
        "type: NodePort, ipFamilyPolicy: PreferDualStack",
    );
    let ips = service.object["spec"]["clusterIPs"].clone();
    let families: Vec<_> = Family::all()
        .zip([&rig.near_server, &rig.far_server])
        .zip(ips.items())
        .collect();
    assert_eq!(families.len(), Family::all().count());
    for ((family, server), _) in &families {
        service.family = *family;
        service.set_slice(family.choose("v4", "v6"), 9000, &[(server, "")]);
    }
    for ((family, server), ip) in families {
        service.family = family;
        rig.pod.client.until_served_by(
            SocketAddr::new(ip.text().parse().expect("an IP"), 80),
            &[server],
        );
        Outside.until_served_by(service.node_port(&rig.near), &[server]);
    }
}

pub fn services_of_another_proxy_are_left_alone(mode: Mode) {
    let rig = Rig::shared(mode);
    let label = "service.kubernetes.io/service-proxy-name";
    let service = Service::labelled(&rig.test, V4, &format!("{label}: other"), "");
    service.serve_from(&[&rig.near_server]);
    let later = Service::serving(&rig.test, V4, "", &[&rig.near_server]);
    rig.pod
        .client
        .until_served_by(later.address(), &[&rig.near_server]);
    holds_for(seconds(1), "no rules", || {
        rig.pod.client.connect(service.address()).is_err()
    });

    let relabel = |value| {
        rig.test.patch(
            "Service",
            service.object.name(),
            json!({"metadata": {"labels": {label: value}}}),
        )
    };
    relabel(None);
    rig.pod
        .client
        .until_served_by(service.address(), &[&rig.near_server]);
    relabel(Some("other"));
    eventually("the rules to go", || {
        rig.pod.client.connect(service.address()).is_err()
    });
}

pub fn a_contested_address_blocks_no_other_service(mode: Mode) {
    let rig = Rig::shared(mode);
    let owner = Service::serving(&rig.test, V4, "type: LoadBalancer", &[&rig.near_server]);
    let address = owner.set_balancer(rig.external_ip(V4), "VIP");
    Outside.until_served_by(address, &[&rig.near_server]);
    let claimant = Service::serving(
        &rig.test,
        V4,
        &format!("externalIPs: [{}]", address.ip()),
        &[&rig.far_server],
    );
    upstream_proxy_fails("it reports no conflict", || {
        eventually("an event from this node", || {
            api::list("Event", &rig.test.namespace, "")
                .iter()
                .any(|event| {
                    event["involvedObject"]["name"] == claimant.object.name()
                        && event["reportingInstance"] == *rig.near.name
                        && event["message"].text().contains(owner.object.name())
                })
        });
        eventually("the Service to be counted", || {
            metric(&rig.near, "kubeproxy_unprogrammed_services") >= 1.0
        });
        rig.pod
            .client
            .until_served_by(claimant.address(), &[&rig.far_server]);
        Outside.until_served_by(address, &[&rig.near_server]);
    });
    drop(owner);
    Outside.until_served_by(address, &[&rig.far_server]);
}
