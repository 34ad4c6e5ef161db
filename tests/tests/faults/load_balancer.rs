//! A TCP load balancer in front of the API server, which counts what passes and can fail its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use blackbox::*;

pub struct LoadBalancer {
    connections: Arc<Mutex<Vec<Arc<Connection>>>>,
}

pub struct Connection {
    client: TcpStream,
    server: TcpStream,
    is_silent: AtomicBool,
    is_closed: AtomicBool,
    bytes_received: AtomicUsize,
}

/// Restarts the node's kubelet with another URL for its API server.
pub fn set_api_server_url(node: &Node, url: &str) {
    node.sh(&format!(
        "sed -i 's|server: .*|server: {url}|' /etc/kubernetes/kubelet.conf; systemctl restart kubelet"
    ));
}

impl LoadBalancer {
    pub fn in_front_of(node: &Node) -> Self {
        lab::enter_network();
        let listener = TcpListener::bind((lab::HUB_IP, 0)).expect("a free port");
        let url = format!("https://{}", listener.local_addr().expect("an address"));
        let connections = Arc::new(Mutex::new(Vec::new()));
        let all = connections.clone();
        thread::spawn(move || {
            for client in listener.incoming() {
                let connection = Arc::new(Connection {
                    client: client.expect("a connection"),
                    server: TcpStream::connect((lab::HUB_IP, 6443)).expect("the API server"),
                    is_silent: AtomicBool::new(false),
                    is_closed: AtomicBool::new(false),
                    bytes_received: AtomicUsize::new(0),
                });
                all.lock()
                    .expect("no panic under the lock")
                    .push(connection.clone());
                let other_way = connection.clone();
                thread::spawn(move || connection.forward(true));
                thread::spawn(move || other_way.forward(false));
            }
        });
        set_api_server_url(node, &url);
        Self { connections }
    }

    pub fn open(&self) -> Vec<Arc<Connection>> {
        let mut all = self
            .connections
            .lock()
            .expect("no panic under the lock")
            .clone();
        all.retain(|connection| connection.is_open());
        all
    }

    /// All that the API server has sent.
    pub fn bytes_received(&self) -> usize {
        let all = self.connections.lock().expect("no panic under the lock");
        all.iter().map(|one| one.bytes_received.load(Relaxed)).sum()
    }
}

impl Connection {
    /// Stops forwarding. The connection stays open and acknowledges data, so TCP keep-alives find nothing wrong.
    pub fn silence(&self) {
        self.is_silent.store(true, Relaxed);
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        for side in [&self.client, &self.server] {
            side.shutdown(Shutdown::Both).ok();
        }
    }

    pub fn is_open(&self) -> bool {
        !self.is_closed.load(Relaxed)
    }

    fn forward(&self, is_to_client: bool) {
        let (mut from, mut to) = match is_to_client {
            true => (&self.server, &self.client),
            false => (&self.client, &self.server),
        };
        to.set_nodelay(true).ok();
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if !self.is_silent.load(Relaxed) && to.write_all(&buffer[..length]).is_err() {
                break;
            }
            if is_to_client {
                self.bytes_received.fetch_add(length, Relaxed);
            }
        }
        if !(is_to_client && self.is_silent.load(Relaxed)) {
            self.close();
        }
    }
}
