//! Static pods from `staticPodURL`.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use blackbox::*;

/// Serves a body at `/pods` to clients with the right header, and redirects other paths there.
struct ManifestServer {
    address: SocketAddr,
    /// `None` makes it answer 503.
    body: Arc<Mutex<Option<String>>>,
}

impl ManifestServer {
    fn start() -> Self {
        let listener = TcpListener::bind((lab::HUB_IP, 0)).expect("a port");
        let server = Self {
            address: listener.local_addr().expect("its address"),
            body: Arc::default(),
        };
        let body = server.body.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                answer(client, body.lock().expect("no panic").clone());
            }
        });
        server
    }

    fn serve(&self, body: Option<Value>) {
        *self.body.lock().expect("no panic") = body.map(|body| body.to_string());
    }
}

fn answer(mut client: TcpStream, body: Option<String>) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let request = lines.take_while(|line| !line.is_empty());
    let request = request.collect::<Vec<_>>().join("\n").to_lowercase();
    let (status, body) = match body {
        _ if !request.starts_with("get /pods ") => ("302 Found\r\nLocation: /pods", String::new()),
        Some(body) if request.contains("x-key: open") => ("200 OK", body),
        _ => ("503 Service Unavailable", String::new()),
    };
    write!(
        client,
        "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}"
    )
    .ok();
}

#[test]
fn pods_follow_the_url_and_outlast_its_outage_and_a_switch() {
    let test = Test::new();
    let server = ManifestServer::start();
    let manifest = |name: &str| {
        let mut pod = pod_manifest(name, "nodeName: null");
        pod["metadata"]["namespace"] = test.namespace.as_str().into();
        pod
    };
    let list = |names: &[&str]| {
        let items: Vec<_> = names.iter().map(|name| manifest(name)).collect();
        Some(json!({"apiVersion": "v1", "kind": "PodList", "items": items}))
    };
    server.serve(list(&["first"]));
    let config = json!({"staticPodURL": format!("http://{}/moved", server.address),
        "staticPodURLHeader": {"X-Key": ["open"]}, "httpCheckFrequency": "1s"});
    let node = Throwaway::with_kubelet(Daemon::Upstream, &config.to_string());
    let mirror = |name: &str| test.pod_named(&format!("{name}-{}", node.name));
    let first = mirror("first");
    let before = first.until_ready();

    server.serve(None);
    node.sh("rm -r /etc/ssl/certs");
    node.switch_kubelet(lab::kubelet());
    node.write(
        "/etc/kubernetes/manifests/file.json",
        manifest("file").to_string(),
    );
    mirror("file").until_ready();
    test.pod("ordinary", node.spec("")).until_ready();

    server.serve(list(&["first", "second"]));
    let second = mirror("second").until_ready();
    assert_eq!(
        second["metadata"]["annotations"]["kubernetes.io/config.source"],
        "http"
    );
    assert_eq!(
        first.until_ready().container_id("main"),
        before.container_id("main")
    );

    server.serve(Some(manifest("second")));
    first.until_gone();
    assert_eq!(
        mirror("second").get().container_id("main"),
        second.container_id("main")
    );
    assert!(mirror("file").get().is("Ready"));
}
