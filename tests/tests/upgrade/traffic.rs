//! Traffic that makes a proxy keep state: open connections, session affinities and UDP flows.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use blackbox::{Node, Test, eventually};

use crate::support::Client::External;
use crate::support::IpFamily::{self, V4};
use crate::support::{Client, ProxyMode, Service, TestServer, under_load};
use crate::udp::ContinuousUdpFlow;

/// The number of affinities and flows to test. A lost one picks the same of two backends again half the time, so one is
/// not enough.
const COPY_COUNT: usize = 4;

pub struct Traffic<'a> {
    node: &'a Node,
    pod: TestServer,
    host: TestServer,
    backends: [TestServer; 2],
    /// The Deployment's Service, whose endpoint follows the readiness that the kubelet reports.
    web: SocketAddr,
    /// One for each family, IPv4 first. Their endpoints change.
    changing_services: Vec<Service<'a>>,
    /// Services with session affinity. Their clients and the UDP flows started while there was only the first backend.
    /// Now there are both.
    affinity_services: Vec<Service<'a>>,
    flows: Vec<ContinuousUdpFlow>,
    _udp_service: Service<'a>,
    connections: Vec<(TcpStream, SocketAddr)>,
}

impl<'a> Traffic<'a> {
    pub fn start(test: &'a Test, node: &'a Node, mode: ProxyMode) -> Self {
        let places = ["client", "host", "first", "second"].map(|name| (name, node));
        let [pod, host, first, second] = TestServer::start(test, places);
        let service = |family, fields| Service::with_backends(test, family, fields, &[&first]);
        let affinity = "type: NodePort, sessionAffinity: ClientIP";
        let affinity_services: Vec<_> = (0..COPY_COUNT).map(|_| service(V4, affinity)).collect();
        let udp_service = service(V4, "type: NodePort");
        let changing_services: Vec<_> = IpFamily::all()
            .map(|family| service(family, "type: NodePort"))
            .collect();
        let web = test.expose("web", 9000);
        eventually("the Deployment to answer", || {
            pod.client.request(web).is_ok()
        });

        for service in affinity_services
            .iter()
            .chain([&udp_service])
            .chain(&changing_services)
        {
            for (client, address) in routes(node, [&pod, &host], service) {
                client.until_served_by(address, &[&first]);
            }
        }
        let mut flows = Vec::new();
        for _ in 0..COPY_COUNT {
            flows.push(ContinuousUdpFlow::start(&pod.client, udp_service.address()));
            flows.push(ContinuousUdpFlow::start(
                &External,
                udp_service.node_port_of(1, node),
            ));
        }
        let mut connections = Vec::new();
        for service in &changing_services {
            for client in [&pod.client, &host.client] {
                let stream = open_connection(node, client, service.address(), mode);
                connections.push((stream, service.address()));
            }
        }

        for service in affinity_services.iter().chain([&udp_service]) {
            service.set_backends(&[&first, &second]);
        }
        // The proxy handles changes in order, so once the last one works, it has seen the others.
        pod.client
            .until_served_by(udp_service.address(), &[&first, &second]);
        let traffic = Self {
            node,
            pod,
            host,
            backends: [first, second],
            web,
            changing_services,
            affinity_services,
            flows,
            _udp_service: udp_service,
            connections,
        };
        traffic.assert_kept();
        traffic
    }

    fn routes(&self, service: &Service<'_>) -> [(&Client, SocketAddr); 3] {
        routes(self.node, [&self.pod, &self.host], service)
    }

    /// Keeps opening connections, and holds one open, on each route. None may fail.
    pub fn without_failures(&self, disturbance: impl FnOnce()) {
        let mut routes = self.routes(&self.changing_services[0]).to_vec();
        routes.push((&self.pod.client, self.web));
        under_load(self.node, &routes, disturbance);
    }

    pub fn assert_kept(&self) {
        let first = &self.backends[0].name;
        for service in &self.affinity_services {
            for (client, address) in self.routes(service) {
                let server = client.request(address).expect("an answer").server;
                assert_eq!(&server, first, "the affinity of {client:?} to {address}");
            }
        }
        for flow in &self.flows {
            flow.assert_only_served_by(first);
        }
        for (stream, address) in &self.connections {
            // In `ebpf` mode the socket is connected to the backend, and only our programs know the Service's address.
            assert_eq!(stream.peer_addr().ok(), Some(*address));
            let mut stream = stream;
            stream.write_all(b"?").expect("an open connection");
            stream.read_exact(&mut [0]).expect("an echo");
        }
    }

    /// Rules or maps that the release left behind would go on leading to the old backend.
    pub fn check_endpoint_change(&self) {
        for backend in self.backends.iter().rev() {
            for service in &self.changing_services {
                service.set_backends(&[backend]);
                for (client, address) in self.routes(service) {
                    client.until_served_by(address, &[backend]);
                }
            }
        }
        // Another test's Service may be changing at that moment.
        eventually("`proxy-rs verify` to find no difference", || {
            let (code, report) = self.node.run_json("proxy-rs verify");
            if code != 0 {
                println!("{report}");
            }
            code == 0
        });
    }
}

impl Drop for Traffic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("--- proxy-rs\n{}", self.node.journal("proxy-rs"));
        }
    }
}

/// To the cluster IP from a pod and from the node, and to the node port from outside.
fn routes<'a>(
    node: &Node,
    [pod, host]: [&'a TestServer; 2],
    service: &Service<'_>,
) -> [(&'a Client, SocketAddr); 3] {
    [
        (&pod.client, service.address()),
        (&host.client, service.address()),
        (&External, service.node_port(node)),
    ]
}

/// Checks that the connection takes its mode's path: balanced in the socket, or translated.
fn open_connection(
    node: &Node,
    client: &Client,
    address: SocketAddr,
    mode: ProxyMode,
) -> TcpStream {
    let translated = mode != ProxyMode::Ebpf;
    client.until_translated(node, address, translated);
    let stream = client.connect(address).expect("a connection");
    assert_eq!(Client::is_translated(node, &stream), translated);
    stream
}
