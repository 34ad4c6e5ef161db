//! The WebSocket protocols that the kubelet turns into SPDY. An API server sends them on only from 1.36, so these
//! call the kubelet directly.

use std::net::TcpStream;

use blackbox::{
    Node, Test, Throwaway, Value, assert_that, default_timeout, eventually, lab, metric_sum,
};
use kube::client::ConfigExt;
use tokio_rustls::rustls::{ClientConnection, StreamOwned};
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message};

use crate::support::{check_since, config_since, get};

const V5: &str = "v5.channel.k8s.io";
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;

struct WebSocket(tungstenite::WebSocket<StreamOwned<ClientConnection, TcpStream>>);

impl WebSocket {
    /// Connects as the API server does.
    fn open(node: &Node, path: &str, protocol: &str) -> Self {
        lab::enter_network();
        let url = format!("wss://{}:10250{path}", node.ip());
        let credentials = format!("{}/pki/apiserver-kubelet-client", lab::env_value("STATE"));
        let mut config = kube::Config::new(url.parse().expect("a URL"));
        config.accept_invalid_certs = true;
        config.auth_info.client_certificate = Some(format!("{credentials}.crt"));
        config.auth_info.client_key = Some(format!("{credentials}.key"));
        let tls = config.rustls_client_config().expect("TLS settings");
        let tls = ClientConnection::new(tls.into(), node.ip().into()).expect("a TLS client");
        let tcp = TcpStream::connect((node.ip(), 10250)).expect("a connection");
        tcp.set_read_timeout(Some(default_timeout()))
            .expect("a timeout");
        let request = ClientRequestBuilder::new(config.cluster_url).with_sub_protocol(protocol);
        let opened = tungstenite::client(request, StreamOwned::new(tls, tcp));
        assert_that(opened.is_ok(), format!("{:?}", opened.as_ref().err()));
        Self(opened.expect("a WebSocket").0)
    }

    fn send(&mut self, parts: &[&[u8]]) {
        self.0
            .send(Message::binary(parts.concat()))
            .expect("a sent message");
    }

    /// Reads until the messages, put together, have this text.
    fn until_text(&mut self, text: &str) {
        let mut received = Vec::new();
        while !String::from_utf8_lossy(&received).contains(text) {
            received.extend(self.0.read().expect(text).into_data());
        }
    }

    /// Reads until the kubelet closes, and returns stdout, stderr and the status.
    fn finish(mut self) -> (String, String, Value) {
        let mut channels = vec![Vec::new(); 4];
        while let Message::Binary(message) = self.0.read().expect("a message") {
            channels[usize::from(message[0])].extend(&message[1..]);
        }
        let text =
            |channel: u8| String::from_utf8_lossy(&channels[usize::from(channel)]).into_owned();
        let status = serde_json::from_str(&text(STATUS)).expect("a status");
        (text(STDOUT), text(STDERR), status)
    }
}

/// A SPDY frame that opens a stream of a port-forward to port 80.
fn open_stream(id: u32, stream_type: &str) -> Vec<u8> {
    let mut headers = 3_u32.to_be_bytes().to_vec();
    for text in ["streamtype", stream_type, "port", "80", "requestid", "0"] {
        headers.extend((text.len() as u32).to_be_bytes());
        headers.extend(text.as_bytes());
    }
    // The headers of all streams are one zlib stream, here of stored blocks. An empty block flushes it.
    let zlib_header: &[u8] = if id == 1 { &[0x78, 1] } else { &[] };
    let stored = |block: &[u8]| {
        let length = block.len() as u16;
        [
            &[0][..],
            &length.to_le_bytes(),
            &(!length).to_le_bytes(),
            block,
        ]
        .concat()
    };
    let payload = [
        &id.to_be_bytes()[..],
        &[0; 6],
        zlib_header,
        &stored(&headers),
        &stored(&[]),
    ];
    spdy_frame(0x8003_0001, &payload.concat())
}

fn spdy_frame(first_word: u32, payload: &[u8]) -> Vec<u8> {
    let header = [first_word, payload.len() as u32].map(u32::to_be_bytes);
    [header.as_flattened(), payload].concat()
}

#[test]
fn the_kubelet_speaks_kubectls_websocket_protocols() {
    let test = Test::new();
    let gate = "featureGates: {ExtendWebSocketsToKubelet: true}";
    let node = Throwaway::ready(config_since("1.36", gate));
    let script = "echo inside >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; while read line; do echo got $line; done";
    let spec = format!("containers: [{{stdin: true, sh: '{script}'}}]");
    let pod = test.pod("a", node.spec(spec));
    pod.until_ready();
    check_since("1.36", || {
        let target = format!("{}/a", test.namespace);
        let exec = |script: &str, streams: &str| {
            let script: String = script.bytes().map(|byte| format!("%{byte:02x}")).collect();
            let query = format!("command=sh&command=-c&command={script}&{streams}");
            WebSocket::open(&node, &format!("/exec/{target}/main?{query}"), V5)
        };

        println!("the end of stdin, large messages, both outputs and the exit code");
        let mut socket = exec(
            "cat >/tmp/in; tr a b </tmp/in; echo oops >&2; exit 3",
            "input=1&output=1&error=1",
        );
        socket.send(&[&[STDIN], &vec![b'a'; 3 << 20]]);
        socket.send(&[&[CLOSE, STDIN]]);
        let (stdout, stderr, status) = socket.finish();
        assert!(stdout == "b".repeat(3 << 20), "{} bytes", stdout.len());
        assert_eq!(stderr, "oops\n");
        assert_eq!(status["reason"], "NonZeroExitCode");
        assert_eq!(status["details"]["causes"][0]["message"], "3");

        println!("a terminal's size");
        let mut socket = exec(
            "until stty size | grep '33 111'; do sleep 0.1; done; read line",
            "input=1&output=1&tty=1",
        );
        socket.send(&[&[RESIZE], br#"{"Width":111,"Height":33}"#]);
        socket.until_text("33 111");
        socket.send(&[&[STDIN], b"\n"]);
        assert_eq!(socket.finish().2["status"], "Success");

        println!("attach");
        let path = format!("/attach/{target}/main?input=1&output=1");
        let mut socket = WebSocket::open(&node, &path, V5);
        socket.send(&[&[STDIN], b"hello\n"]);
        socket.until_text("got hello");

        println!("port-forward");
        eventually("the server to listen", || {
            pod.try_sh("main", "netstat -ltn | grep -q :80").success
        });
        let path = format!("/portForward/{target}");
        let mut socket = WebSocket::open(&node, &path, "SPDY/3.1+portforward.k8s.io");
        socket.send(&[&open_stream(1, "error"), &open_stream(3, "data")]);
        socket.send(&[&spdy_frame(3, b"GET / HTTP/1.0\r\n\r\n")]);
        socket.until_text("inside");

        let metrics = get(&node, "/metrics");
        assert_eq!(
            metric_sum(&metrics, "kubelet_websocket_streaming_requests_total"),
            4.0
        );
    });
}
