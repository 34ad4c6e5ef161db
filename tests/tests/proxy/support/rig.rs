//! Nodes with a proxy in a chosen mode, and servers on them for hand-written EndpointSlices to name.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;

use blackbox::{Daemon, Node, Test, Throwaway, Value, View, eventually, json, lab, yaml};

use super::{Client, Family, Mode};

const CONFIG: &str = "/etc/kubernetes/kube-proxy.yaml";

/// A test server, which is also a place for clients.
pub struct Server {
    /// The name that it answers with.
    pub name: String,
    pub node: Node,
    pub client: Client,
    ips: Vec<IpAddr>,
}

impl Server {
    /// Starts a pod for each name. The one called `host` is in the node's network.
    pub fn start<const N: usize>(test: &Test, places: [(&str, &Node); N]) -> [Self; N] {
        let pods = places.map(|(name, node)| {
            let socket = format!("/run/{}-{name}", test.namespace);
            let spec = format!(
                "
                metadata: {{labels: {{app: {name}}}}}
                hostNetwork: {}
                volumes: [{{name: run, hostPath: {{path: /run}}}}]
                containers:
                - image: server
                  env: [{{name: SOCKETS, value: /host{socket}}}, {{name: PORT_OFFSET, value: '{}'}}]
                  volumeMounts: [{{name: run, mountPath: /host/run}}]",
                name == "host",
                if name == "host" { 10000 } else { 0 },
            );
            (test.pod(name, node.spec(spec)), node, socket)
        });
        pods.map(|(pod, node, socket)| {
            let status = pod.until_ready();
            eventually("the test server to listen", || node.exists(&socket));
            let ips = status["status"]["podIPs"]
                .items()
                .iter()
                .map(|ip| ip["ip"].text().parse().expect("an IP"));
            let name = if pod.name == "host" {
                node.name.clone()
            } else {
                pod.name
            };
            Self {
                name,
                node: node.clone(),
                client: Client::At(node.path(&socket)),
                ips: ips.collect(),
            }
        })
    }

    pub fn ip(&self, family: Family) -> IpAddr {
        *self
            .ips
            .iter()
            .find(|ip| family.has(**ip))
            .expect("an address of each family")
    }

    /// An endpoint of an EndpointSlice, with more fields in YAML.
    pub fn endpoint(&self, family: Family, fields: &str) -> Value {
        let mut endpoint = yaml(&format!("{{{fields}}}"));
        endpoint["addresses"] = json!([self.ip(family)]);
        endpoint["nodeName"] = self.node.name.as_str().into();
        endpoint
    }

    /// Runs a command of the node's in the pod's network namespace.
    #[track_caller]
    pub fn in_network(&self, command: &str) -> String {
        let has_address = format!("ip -n $space addr | grep -q ' {}/'", self.ip(Family::V4));
        let find = format!(
            "for space in $(ls /run/netns); do if {has_address}; then echo $space; fi; done"
        );
        self.node.sh(&format!("ip netns exec $({find}) {command}"))
    }
}

/// Clients are on the near node. With one node, that is the far one too.
pub struct Rig {
    pub test: Test,
    pub near: Node,
    pub far: Node,
    /// The pod that clients usually run in, and one in the near node's network.
    pub pod: Server,
    pub host: Server,
    pub near_server: Server,
    pub far_server: Server,
    /// Dropped after the namespace.
    _machines: Vec<Throwaway>,
}

impl Rig {
    /// Two nodes that running tests share, and so must not disturb.
    pub fn shared(mode: Mode) -> Arc<Self> {
        static RIGS: [Mutex<Weak<Rig>>; 3] = [const { Mutex::new(Weak::new()) }; 3];
        let mut slot = RIGS[mode as usize]
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        slot.upgrade().unwrap_or_else(|| {
            let rig = Arc::new(Self::new(2, lab::proxy(), mode));
            *slot = Arc::downgrade(&rig);
            rig
        })
    }

    pub fn new(nodes: usize, daemon: Daemon, mode: Mode) -> Self {
        Self::with(nodes, |node| node.switch_proxy(daemon, mode.name(daemon)))
    }

    pub fn with(nodes: usize, prepare: impl Fn(&Node) + Sync) -> Self {
        let boot = || {
            let node = Throwaway::ready("");
            node.patch(&format!(
                "metadata: {{labels: {{topology.kubernetes.io/zone: {}}}}}",
                node.name
            ));
            prepare(&node);
            node
        };
        let machines: Vec<_> = thread::scope(|scope| {
            let booting: Vec<_> = (0..nodes).map(|_| scope.spawn(boot)).collect();
            booting
                .into_iter()
                .map(|node| node.join().expect("a node"))
                .collect()
        });
        let near = Node::clone(&machines[0]);
        let far = Node::clone(&machines[nodes - 1]);
        if nodes > 1 {
            route_pods(&near, &far);
            route_pods(&far, &near);
        }
        for family in Family::all() {
            let range = family
                .choose("198.18.N.0/24", "fd00:198:N::/64")
                .replace('N', &near.number().to_string());
            lab::script(&[
                "run",
                "ip",
                "route",
                "add",
                &range,
                "via",
                &family.node_ip(&near).to_string(),
            ])
            .ok();
        }
        let test = Test::new();
        let places = [
            ("client", &near),
            ("host", &near),
            ("near", &near),
            ("far", &far),
        ];
        let [pod, host, near_server, far_server] = Server::start(&test, places);
        Self {
            test,
            near,
            far,
            pod,
            host,
            near_server,
            far_server,
            _machines: machines,
        }
    }

    /// An unused address that the outside routes to the near node, as a load balancer's would be.
    pub fn external_ip(&self, family: Family) -> IpAddr {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let node = self.near.number();
        let host = NEXT.fetch_add(1, Ordering::Relaxed);
        family
            .choose(
                format!("198.18.{node}.{host}"),
                format!("fd00:198:{node}::{host}"),
            )
            .parse()
            .expect("an IP")
    }

    /// Restarts the near node's proxy with the lab's configuration and these fields.
    #[track_caller]
    pub fn configure(&self, fields: &str) {
        let mut config = yaml(&self.near.sh(&format!(
            "cp --update=none {CONFIG} {CONFIG}.lab; cat {CONFIG}.lab"
        )));
        for (field, value) in yaml(fields).as_object().expect("a map") {
            config[field] = value.clone();
        }
        self.near.write(CONFIG, config.to_string());
        self.near.sh("systemctl restart kube-proxy");
        self.until_synced();
    }

    /// Waits until the near node's proxy has written its rules since it started.
    #[track_caller]
    pub fn until_synced(&self) {
        eventually("the first sync", || {
            metric(
                &self.near,
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
            ) > 0.0
        });
    }
}

fn route_pods(from: &Node, to: &Node) {
    for family in Family::all() {
        from.sh(&format!(
            "ip route add {} via {}",
            family.pod_range(to),
            family.node_ip(to)
        ));
    }
}

/// The sum of a metric's series. It is absent while the proxy does not answer.
#[track_caller]
pub fn metric(node: &Node, name: &str) -> f64 {
    let text = node
        .in_network(|| blackbox::http_get(([127, 0, 0, 1], 10249).into(), "/metrics"))
        .unwrap_or_default();
    blackbox::metric_sum(&text, name)
}
