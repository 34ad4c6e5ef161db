//! A proxy in front of the lab's registry that records each pull, and holds all requests until it is released.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use crate::{Node, lab};

#[derive(Default)]
struct Shared {
    released: OnceLock<Duration>,
    pulls: Mutex<Vec<String>>,
}

pub struct SlowRegistry {
    address: String,
    shared: Arc<Shared>,
}

impl SlowRegistry {
    pub fn for_node(node: &Node) -> Self {
        let listener = TcpListener::bind((lab::HUB_IP, 0)).expect("a free port");
        let address = listener.local_addr().expect("its address").to_string();
        let hosts = format!("server = \"http://{address}\"\n[host.\"http://{address}\"]\n");
        node.write(
            &format!("/etc/containerd/certs.d/{address}/hosts.toml"),
            hosts,
        );
        let registry = Self {
            address,
            shared: Arc::default(),
        };
        let shared = registry.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || relay(client, &shared));
            }
        });
        registry
    }

    /// Pushes a distinct busybox image, and returns a reference that pulls it through this proxy.
    pub fn image(&self, name: &str) -> String {
        lab::push_busybox(
            &crate::json!({"Cmd": ["sh", "-c", crate::IDLE_SCRIPT], "Labels": {"name": name}}),
            &format!("{name}:1"),
        );
        format!("{}/{name}:1", self.address)
    }

    /// The image's name, for each pull that has begun.
    pub fn pulls(&self) -> Vec<String> {
        self.shared
            .pulls
            .lock()
            .expect("no panic under the lock")
            .clone()
    }

    pub fn release(&self) {
        self.release_with_delay(Duration::ZERO);
    }

    /// Each pull takes this much longer from now on.
    pub fn release_with_delay(&self, delay: Duration) {
        self.shared.released.get_or_init(|| delay);
    }
}

fn relay(mut client: TcpStream, shared: &Shared) -> io::Result<()> {
    let mut registry = TcpStream::connect(lab::PUBLIC_REGISTRY)?;
    let mut from = registry.try_clone()?;
    let mut to = client.try_clone()?;
    thread::spawn(move || io::copy(&mut from, &mut to));
    let mut buffer = [0; 8192];
    while let length @ 1.. = client.read(&mut buffer)? {
        // A pull begins by resolving the tag.
        let request = String::from_utf8_lossy(&buffer[..length]);
        if let Some((name, _)) = request
            .strip_prefix("HEAD /v2/")
            .and_then(|path| path.split_once("/manifests/1"))
        {
            shared
                .pulls
                .lock()
                .expect("no panic under the lock")
                .push(name.into());
            thread::sleep(*shared.released.wait());
        }
        shared.released.wait();
        registry.write_all(&buffer[..length])?;
    }
    registry.shutdown(Shutdown::Both)
}
