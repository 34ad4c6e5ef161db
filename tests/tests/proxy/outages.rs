//! Traffic flows, and changes are caught up, whatever happens to the proxy, the API server or the firewall.

use blackbox::{Daemon, View, api, eventually, lab, upstream_proxy_fails};

use crate::support::Client::Outside;
use crate::support::Family::V4;
use crate::support::{Mode, Rig, Service, metric, under_load};

in_every_mode!(restarts_outages_and_flushes_are_survived);

fn restarts_outages_and_flushes_are_survived(mode: Mode) {
    let rig = Rig::new(1, lab::proxy(), mode);
    let steady = Service::serving(&rig.test, V4, "type: NodePort", &[&rig.near_server]);
    let routes = [
        (&rig.pod.client, steady.address()),
        (&Outside, steady.node_port(&rig.near)),
    ];
    routes
        .iter()
        .for_each(|(client, address)| client.until_served_by(*address, &[&rig.near_server]));
    under_load(&rig.near, &routes, || {
        restart(&rig);
        lose_the_api_server(&rig, mode);
    });
    flush(&rig, &steady, mode);
}

fn restart(rig: &Rig) {
    let client = &rig.pod.client;
    let near = &rig.near_server;
    let far = &rig.far_server;
    let [moved, deleted] = [(); 2].map(|()| Service::serving(&rig.test, V4, "", &[near]));
    let servers = [far, near, &rig.pod];
    let sticky =
        [(); 4].map(|()| Service::serving(&rig.test, V4, "sessionAffinity: ClientIP", &servers));
    let choices = || {
        sticky
            .each_ref()
            .map(|service| client.ask(service.address()).ok())
    };
    let flow = client.flow(moved.address());
    let deleted_address = deleted.address();
    flow.until_served_by(near);
    eventually("every Service to answer", || {
        client.ask(deleted_address).is_ok() && choices().iter().all(Option::is_some)
    });
    let bound = choices();

    rig.near
        .sh("systemctl kill --signal=KILL kube-proxy; systemctl stop kube-proxy");
    moved.serve_from(&[far]);
    drop(deleted);
    rig.near.sh("systemctl start kube-proxy");
    client.until_served_by(moved.address(), &[far]);
    flow.until_served_by(far);
    eventually("the deleted Service to go", || {
        client.connect(deleted_address).is_err()
    });
    assert_eq!(choices(), bound);
}

/// The proxy first loses its watches, and then starts with no API server at all.
fn lose_the_api_server(rig: &Rig, mode: Mode) {
    let client = &rig.pod.client;
    let near = &rig.near_server;
    let far = &rig.far_server;
    let service = Service::serving(&rig.test, V4, "", &[near]);
    client.until_served_by(service.address(), &[near]);
    for (restart, old, new) in [(false, near, far), (true, far, &rig.pod)] {
        rig.near.sh("nft 'add table ip outage; add chain ip outage out { type filter hook output priority 0; }
                add rule ip outage out tcp dport 6443 reject with tcp reset'
            ss --kill dport = 6443");
        service.serve_from(&[new]);
        if restart {
            rig.near.sh("systemctl restart kube-proxy");
            let log = "journalctl -o cat _SYSTEMD_INVOCATION_ID=$(systemctl show -P InvocationID kube-proxy)";
            eventually("the proxy to try", || {
                rig.near
                    .sh(log)
                    .to_lowercase()
                    .contains("connection refused")
            });
        }
        client.until_served_by(service.address(), &[old]);
        if mode.has_short_cut() {
            client.until_translated(&rig.near, service.address(), false);
        }
        rig.near.sh("nft delete table ip outage");
        client.until_served_by(service.address(), &[new]);
    }
}

fn flush(rig: &Rig, service: &Service<'_>, mode: Mode) {
    let is_served = || Outside.ask(service.node_port(&rig.near)).is_ok();
    let partial = match (lab::proxy(), mode.section()) {
        (_, "iptables") => "iptables -w -t nat -F",
        (Daemon::Ours, _) => "nft flush map ip proxy-rs node-ports",
        (Daemon::Upstream, _) => "nft flush map ip kube-proxy service-nodeports",
    };
    rig.configure(&format!("{}: {{syncPeriod: 1h}}", mode.section()));
    upstream_proxy_fails("it looks only once in each syncPeriod", || {
        for (count, damage) in [(1.0, "nft flush ruleset"), (2.0, partial)] {
            eventually("the Service to answer", is_served);
            rig.near.sh(damage);
            eventually(&format!("a repair after {damage}"), is_served);
            eventually("the repair to be counted", || {
                metric(&rig.near, "kubeproxy_rule_repairs_total") >= count
            });
        }
    });
}

/// The legacy back end has no notifications, and here it lacks the extension that affinity needs.
#[test]
fn legacy_iptables_is_repaired_and_a_refused_service_blocks_no_other() {
    let rig = Rig::with(1, |node| {
        node.sh("update-alternatives --quiet --set iptables /usr/sbin/iptables-legacy
            nft flush ruleset
            iptables -w -t mangle -N KUBE-IPTABLES-HINT || iptables -w -t mangle -S KUBE-IPTABLES-HINT
            mv /usr/lib/*/xtables/libxt_recent.so /root/");
        node.switch_proxy(Daemon::Ours, "iptables");
    });
    rig.configure("iptables: {syncPeriod: 2s}");
    let client = &rig.pod.client;
    let servers = [&rig.near_server];
    let refused = Service::serving(&rig.test, V4, "sessionAffinity: ClientIP", &servers);
    eventually("an event", || {
        let events = api::list("Event", &rig.test.namespace, "");
        events.iter().any(|event| {
            event["involvedObject"]["name"] == refused.object.name()
                && event["message"].text().contains("recent")
        })
    });
    eventually("the Service to be counted", || {
        metric(&rig.near, "kubeproxy_unprogrammed_services") >= 1.0
    });
    let later = Service::serving(&rig.test, V4, "", &servers);
    client.until_served_by(later.address(), &servers);
    rig.near.sh("mv /root/libxt_recent.so /usr/lib/*/xtables/");
    client.until_served_by(refused.address(), &servers);

    rig.near
        .sh("iptables-legacy -w -t nat -S PROXY-RS-SERVICES; iptables-legacy -w -t nat -F");
    client.until_served_by(later.address(), &servers);
    assert!(!rig.near.sh("iptables-nft-save").contains("PROXY-RS"));
}
