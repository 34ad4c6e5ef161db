//! Traffic policies, and the health checks that go with them.

use blackbox::{ObjectExt, Value, eventually, http_get, json};

use crate::support::Client::External;
use crate::support::{IpFamily, ProxyCluster, ProxyMode, Service};

const LOCAL_LOAD_BALANCER: &str = "type: LoadBalancer, externalTrafficPolicy: Local";
pub const TERMINATING_SERVING: &str =
    "conditions: {ready: false, serving: true, terminating: true}";

pub fn external_policy_local_keeps_the_source_ip_and_stays_on_the_node(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    for family in IpFamily::all() {
        let both = [&cluster.local_backend, &cluster.remote_backend];
        let service = Service::with_backends(&cluster.test, family, LOCAL_LOAD_BALANCER, &both);
        let addresses = [
            service.set_load_balancer_ingress(cluster.external_ip(family), "VIP"),
            service.node_port(&cluster.local_node),
        ];
        for address in addresses {
            assert_eq!(
                External.source_ip_seen_by(address, &cluster.local_backend),
                family.external_client_ip()
            );
            cluster.client_pod.client.until_served_by(address, &both);
            cluster
                .host_network_pod
                .client
                .until_served_by(address, &both);
        }
        service.set_backends(&[&cluster.remote_backend]);
        for address in addresses {
            External.until_dropped(address);
            assert_eq!(
                cluster
                    .client_pod
                    .client
                    .source_ip_seen_by(address, &cluster.remote_backend),
                cluster.client_pod.ip(family)
            );
            assert_eq!(
                cluster
                    .host_network_pod
                    .client
                    .source_ip_seen_by(address, &cluster.remote_backend),
                family.node_ip(&cluster.local_node)
            );
        }
        service.set_endpoints(&[
            (&cluster.local_backend, TERMINATING_SERVING),
            (&cluster.remote_backend, ""),
        ]);
        External.until_served_by(addresses[0], &[&cluster.local_backend]);
        cluster
            .client_pod
            .client
            .until_served_by(addresses[0], &[&cluster.remote_backend]);
    }
}

pub fn internal_policy_local_stays_on_the_node(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    for family in IpFamily::all() {
        let both = [&cluster.local_backend, &cluster.remote_backend];
        let service = Service::with_backends(
            &cluster.test,
            family,
            "type: NodePort, internalTrafficPolicy: Local",
            &both,
        );
        cluster
            .client_pod
            .client
            .until_served_by(service.address(), &[&cluster.local_backend]);
        cluster
            .remote_backend
            .client
            .until_served_by(service.address(), &[&cluster.remote_backend]);
        External.until_served_by(service.node_port(&cluster.local_node), &both);
        service.set_backends(&[&cluster.remote_backend]);
        cluster.client_pod.client.until_dropped(service.address());
        service.set_backends(&[]);
        cluster.client_pod.client.until_refused(service.address());
    }
}

pub fn health_check_ports_count_local_ready_endpoints(mode: ProxyMode) {
    let cluster = ProxyCluster::shared(mode);
    for family in IpFamily::all() {
        let service = Service::with_backends(
            &cluster.test,
            family,
            LOCAL_LOAD_BALANCER,
            &[&cluster.local_backend, &cluster.client_pod],
        );
        let local = service.health_check_node_port(&cluster.local_node);
        let remote = service.health_check_node_port(&cluster.remote_node);
        let expected = json!({
            "service": {"namespace": cluster.test.namespace, "name": service.object.name()},
            "localEndpoints": 2,
            "serviceProxyHealthy": true,
        });
        let body = || serde_json::from_str::<Value>(&http_get(local, "/healthz").ok()?).ok();
        eventually("two local endpoints", || body().as_ref() == Some(&expected));
        let is_unhealthy = |address| {
            http_get(address, "/").is_err_and(|reply| reply.to_string().contains(" 503 "))
        };
        eventually("no endpoint on the other node", || is_unhealthy(remote));

        service.set_endpoints(&[(&cluster.local_backend, TERMINATING_SERVING)]);
        eventually("a draining endpoint not to count", || is_unhealthy(local));
        drop(service);
        External.until_refused(local);
    }
}
