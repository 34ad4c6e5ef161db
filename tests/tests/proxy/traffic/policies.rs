//! Traffic policies, and the health checks that go with them.

use blackbox::{Value, View, eventually, http_get, json};

use crate::support::Client::Outside;
use crate::support::{Family, Mode, Rig, Service};

const LOCAL_BALANCER: &str = "type: LoadBalancer, externalTrafficPolicy: Local";
pub const DRAINING: &str = "conditions: {ready: false, serving: true, terminating: true}";

pub fn external_policy_local_keeps_the_source_and_the_node(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let both = [&rig.near_server, &rig.far_server];
        let service = Service::serving(&rig.test, family, LOCAL_BALANCER, &both);
        let addresses = [
            service.set_balancer(rig.external_ip(family), "VIP"),
            service.node_port(&rig.near),
        ];
        for address in addresses {
            assert_eq!(
                Outside.seen_by(address, &rig.near_server),
                family.outside_ip()
            );
            rig.pod.client.until_served_by(address, &both);
            rig.host.client.until_served_by(address, &both);
        }
        service.serve_from(&[&rig.far_server]);
        for address in addresses {
            Outside.until_dropped(address);
            assert_eq!(
                rig.pod.client.seen_by(address, &rig.far_server),
                rig.pod.ip(family)
            );
            assert_eq!(
                rig.host.client.seen_by(address, &rig.far_server),
                family.node_ip(&rig.near)
            );
        }
        service.set_endpoints(&[(&rig.near_server, DRAINING), (&rig.far_server, "")]);
        Outside.until_served_by(addresses[0], &[&rig.near_server]);
        rig.pod
            .client
            .until_served_by(addresses[0], &[&rig.far_server]);
    }
}

pub fn internal_policy_local_stays_on_the_node(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let both = [&rig.near_server, &rig.far_server];
        let service = Service::serving(
            &rig.test,
            family,
            "type: NodePort, internalTrafficPolicy: Local",
            &both,
        );
        rig.pod
            .client
            .until_served_by(service.address(), &[&rig.near_server]);
        rig.far_server
            .client
            .until_served_by(service.address(), &[&rig.far_server]);
        Outside.until_served_by(service.node_port(&rig.near), &both);
        service.serve_from(&[&rig.far_server]);
        rig.pod.client.until_dropped(service.address());
        service.serve_from(&[]);
        rig.pod.client.until_refused(service.address());
    }
}

pub fn health_check_ports_count_local_ready_endpoints(mode: Mode) {
    let rig = Rig::shared(mode);
    for family in Family::all() {
        let service = Service::serving(
            &rig.test,
            family,
            LOCAL_BALANCER,
            &[&rig.near_server, &rig.pod],
        );
        let near = service.health_port(&rig.near);
        let far = service.health_port(&rig.far);
        let expected = json!({
            "service": {"namespace": rig.test.namespace, "name": service.object.name()},
            "localEndpoints": 2,
            "serviceProxyHealthy": true,
        });
        let body = || serde_json::from_str::<Value>(&http_get(near, "/healthz").ok()?).ok();
        eventually("two local endpoints", || body().as_ref() == Some(&expected));
        let is_unhealthy = |address| {
            http_get(address, "/").is_err_and(|reply| reply.to_string().contains(" 503 "))
        };
        eventually("no endpoint on the other node", || is_unhealthy(far));

        service.set_endpoints(&[(&rig.near_server, DRAINING)]);
        eventually("a draining endpoint not to count", || is_unhealthy(near));
        drop(service);
        Outside.until_refused(near);
    }
}
