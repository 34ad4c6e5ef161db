//! Traffic that makes a proxy keep state: open connections, session affinities and UDP flows.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use blackbox::{Node, Test, eventually};

use crate::support::Client::Outside;
use crate::support::Family::{self, V4};
use crate::support::{Client, Mode, Server, Service, under_load};
use crate::udp::UdpFlow;

/// An affinity or a flow that was lost picks the same of two backends again half the time, so there are several of each.
const COPIES: usize = 4;

pub struct Traffic<'a> {
    node: &'a Node,
    pod: Server,
    host: Server,
    backends: [Server; 2],
    /// The Deployment's Service, whose endpoint follows the readiness that the kubelet reports.
    web: SocketAddr,
    /// One for each family, IPv4 first. Their endpoints change.
    moving: Vec<Service<'a>>,
    /// Their clients came when they had only the first backend, and so did the flows. Now they have both.
    sticky: Vec<Service<'a>>,
    flows: Vec<UdpFlow>,
    _datagrams: Service<'a>,
    connections: Vec<(TcpStream, SocketAddr)>,
}

impl<'a> Traffic<'a> {
    pub fn start(test: &'a Test, node: &'a Node, mode: Mode) -> Self {
        let places = ["client", "host", "first", "second"].map(|name| (name, node));
        let [pod, host, first, second] = Server::start(test, places);
        let service = |family, fields| Service::serving(test, family, fields, &[&first]);
        let affinity = "type: NodePort, sessionAffinity: ClientIP";
        let sticky: Vec<_> = (0..COPIES).map(|_| service(V4, affinity)).collect();
        let datagrams = service(V4, "type: NodePort");
        let moving: Vec<_> = Family::all()
            .map(|family| service(family, "type: NodePort"))
            .collect();
        let web = test.expose("web", 9000);
        eventually("the Deployment to answer", || pod.client.ask(web).is_ok());

        for service in sticky.iter().chain([&datagrams]).chain(&moving) {
            for (client, address) in routes(node, [&pod, &host], service) {
                client.until_served_by(address, &[&first]);
            }
        }
        let mut flows = Vec::new();
        for _ in 0..COPIES {
            flows.push(UdpFlow::start(&pod.client, datagrams.address()));
            flows.push(UdpFlow::start(&Outside, datagrams.node_port_of(1, node)));
        }
        let mut connections = Vec::new();
        for service in &moving {
            for client in [&pod.client, &host.client] {
                let stream = open_connection(node, client, service.address(), mode);
                connections.push((stream, service.address()));
            }
        }

        for service in sticky.iter().chain([&datagrams]) {
            service.serve_from(&[&first, &second]);
        }
        // The last change shows that the earlier ones have been seen.
        pod.client
            .until_served_by(datagrams.address(), &[&first, &second]);
        let traffic = Self {
            node,
            pod,
            host,
            backends: [first, second],
            web,
            moving,
            sticky,
            flows,
            _datagrams: datagrams,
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
        let mut routes = self.routes(&self.moving[0]).to_vec();
        routes.push((&self.pod.client, self.web));
        under_load(self.node, &routes, disturbance);
    }

    pub fn assert_kept(&self) {
        let first = &self.backends[0].name;
        for service in &self.sticky {
            for (client, address) in self.routes(service) {
                let server = client.ask(address).expect("an answer").server;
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
            for service in &self.moving {
                service.serve_from(&[backend]);
                for (client, address) in self.routes(service) {
                    client.until_served_by(address, &[backend]);
                }
            }
        }
        // Another test's Service may be changing at that moment.
        eventually("`proxy-rs verify` to find no difference", || {
            let (code, report) = self.node.ask("proxy-rs verify");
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
    [pod, host]: [&'a Server; 2],
    service: &Service<'_>,
) -> [(&'a Client, SocketAddr); 3] {
    [
        (&pod.client, service.address()),
        (&host.client, service.address()),
        (&Outside, service.node_port(node)),
    ]
}

/// Checks that the connection takes its mode's path: balanced in the socket, or translated.
fn open_connection(node: &Node, client: &Client, address: SocketAddr, mode: Mode) -> TcpStream {
    let translated = mode != Mode::Ebpf;
    client.until_translated(node, address, translated);
    let stream = client.connect(address).expect("a connection");
    assert_eq!(Client::is_translated(node, &stream), translated);
    stream
}
