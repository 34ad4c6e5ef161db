//! Probes and hooks against servers that Go's client accepts and a stricter one would reject. The servers run in the
//! hub.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use blackbox::*;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const SHORT_BODY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nshort";

fn get(scheme: &str, port: u16) -> Value {
    json!({"scheme": scheme, "host": lab::HUB_IP, "port": port})
}

fn serve(handle: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind((lab::HUB_IP, 0)).expect("a free port");
    let port = listener.local_addr().expect("an address").port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(client));
        }
    });
    port
}

/// Answers a request whose first line has this text, and leaves any other unanswered.
fn answer(client: &mut (impl Read + Write), wanted: &str, reply: &str) {
    let lines = BufReader::new(&mut *client).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    if head.first().is_some_and(|line| line.contains(wanted)) {
        client
            .write_all(reply.as_bytes())
            .and_then(|()| client.flush())
            .ok();
    }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, which a test server does not need"
)]
fn tls_settings(protocol: &str) -> Arc<ServerConfig> {
    let made = rcgen::generate_simple_self_signed([]).expect("a certificate");
    let key = made.signing_key.serialize_der().try_into().expect("a key");
    let builder = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("versions")
        .with_no_client_auth();
    let mut settings = builder
        .with_single_cert(vec![made.cert.into()], key)
        .expect("a pair");
    settings.alpn_protocols = vec![protocol.into()];
    Arc::new(settings)
}

fn without_close_notify() -> u16 {
    let settings = tls_settings("http/1.1");
    serve(move |client| {
        let tls = ServerConnection::new(settings.clone()).expect("a connection");
        answer(
            &mut StreamOwned::new(tls, client),
            "",
            "HTTP/1.0 200 OK\r\n\r\nno length",
        );
    })
}

fn only_http2() -> u16 {
    let acceptor = tokio_rustls::TlsAcceptor::from(tls_settings("h2"));
    serve(move |client| {
        api::block_on(async {
            client.set_nonblocking(true).ok()?;
            let client = acceptor
                .accept(tokio::net::TcpStream::from_std(client).ok()?)
                .await
                .ok()?;
            let hello = hyper::service::service_fn(async |_| {
                http::Response::builder().body("hello".to_owned())
            });
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            server
                .serve_connection(TokioIo::new(client), hello)
                .await
                .ok()
        });
    })
}

/// OpenSSL's own server, with a new key of this kind and these options.
fn openssl(key: &str, options: &str) -> (u16, BackgroundProcess) {
    let script = format!(
        "cd $(mktemp -d -p {}); openssl req -x509 -nodes -subj /CN=x -newkey {key} -keyout key -out cert 2>/dev/null
        exec openssl s_server -www -accept {}:0 -key key -cert cert {options} 2>/dev/null",
        lab::env_value("STATE"),
        lab::HUB_IP
    );
    let mut server = BackgroundProcess::start(
        Command::new("sh")
            .args(["-ec", &script])
            .stdout(Stdio::piped()),
    );
    let lines = BufReader::new(server.0.stdout.as_mut().expect("a pipe")).lines();
    let address = lines
        .map_while(Result::ok)
        .find(|line| line.starts_with("ACCEPT"));
    let port = address.and_then(|line| line.rsplit_once(':')?.1.parse().ok());
    (port.expect("a port"), server)
}

#[test]
fn a_server_that_answers_200_passes_probes_and_hooks_with_unusual_tls_or_http() {
    let test = Test::new();
    let p521 = "ec -pkeyopt ec_paramgen_curve:P-521";
    let openssl_servers = [
        ("p521", openssl(p521, "")),
        ("p521-old", openssl(p521, "-tls1_2 -groups P-521")),
        (
            "cbc-rsa",
            openssl("rsa:2048", "-tls1_2 -cipher ECDHE-RSA-AES128-SHA"),
        ),
        (
            "cbc-ecdsa",
            openssl(
                "ec -pkeyopt ec_paramgen_curve:P-256",
                "-tls1_2 -cipher ECDHE-ECDSA-AES256-SHA",
            ),
        ),
    ];
    let folded =
        "HTTP/1.1 200 OK\r\nX-Long: one\r\n two\r\nX-Spaced : three\r\nContent-Length: 0\r\n\r\n";
    let mut by_url = get(
        "HTTP",
        serve(|mut client| answer(&mut client, "GET /healthz ", OK)),
    );
    by_url["path"] = "http://localhost:8001/healthz".into();
    let mut requests = vec![
        ("no-close-notify", get("HTTPS", without_close_notify())),
        (
            "folded",
            get(
                "HTTP",
                serve(move |mut client| answer(&mut client, "", folded)),
            ),
        ),
        ("url", by_url),
    ];
    requests.extend(
        openssl_servers
            .iter()
            .map(|(name, (port, _))| (*name, get("HTTPS", *port))),
    );
    let container = |(name, get): &(&str, Value)| json!({"name": name, "readinessProbe": {"httpGet": get, "timeoutSeconds": 30}, "lifecycle": {"postStart": {"httpGet": get}}});
    let pod = test.pod(
        "web",
        json!({"containers": requests.iter().map(container).collect::<Vec<_>>()}),
    );
    let ready = pod.until_ready();
    for (name, _) in requests {
        assert_eq!(ready.restarts(name), 0, "{name}");
    }
    assert!(
        pod.events()
            .iter()
            .all(|event| event["reason"] != "LifecycleHTTPFallback")
    );
}

#[test]
fn a_server_with_only_http2_passes_probes_and_hooks() {
    let test = Test::new();
    let get = get("HTTPS", only_http2());
    let probed = json!({"readinessProbe": {"httpGet": get, "timeoutSeconds": 30}});
    test.pod("probed", json!({"containers": [probed]}))
        .until_ready();

    let hooked = json!({"lifecycle": {"postStart": {"httpGet": get}}});
    let pod = test.pod("hooked", json!({"containers": [hooked]}));
    upstream_kubelet_fails("its hooks speak only HTTP/1", || {
        assert_eq!(pod.until_ready().restarts("main"), 0);
    });
}

#[test]
fn a_body_that_is_short_or_stays_open_restarts_nothing() {
    let test = Test::new();
    let short = get(
        "HTTP",
        serve(|mut client| answer(&mut client, "", SHORT_BODY)),
    );
    let open = serve(|mut client| {
        answer(&mut client, "", SHORT_BODY);
        client.read_to_end(&mut Vec::new()).ok();
    });
    let probe = |get: &Value| json!({"httpGet": get, "periodSeconds": 1, "failureThreshold": 2, "timeoutSeconds": 3});
    let pods = [
        (
            "short",
            json!({"livenessProbe": probe(&short), "lifecycle": {"postStart": {"httpGet": short}}}),
        ),
        ("open", json!({"livenessProbe": probe(&get("HTTP", open))})),
    ];
    for pod in pods.map(|(name, container)| test.pod(name, json!({"containers": [container]}))) {
        eventually("three errors", || {
            let is_third = |event: &Value| {
                event["message"].text().contains("probe errored")
                    && event["count"].as_u64() >= Some(3)
            };
            pod.events().iter().any(is_third)
        });
        assert_eq!(pod.get().restarts("main"), 0);
    }
}
