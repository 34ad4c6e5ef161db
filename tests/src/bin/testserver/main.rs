//! The server that tests run in pods. Usage: `testserver [SWITCH...]`, with the switches that are on at its start.
//!
//! | Port | Serves |
//! |---|---|
//! | 8080, 8443 | HTTP and HTTPS: see `web.rs` |
//! | 9000 | TCP and UDP: the line `HOSTNAME CLIENT_IP`, then an echo |
//! | 9001 | TCP, only while the switch `tcp` is on |
//! | 9090 | gRPC health: a service for each switch |
//!
//! `PORT_OFFSET` moves all ports, for pods in the host's network. After SIGTERM it serves for `LINGER` more seconds.
//! `SOCKETS` names a Unix socket on which to serve `sockets.rs`.

mod sockets;
mod switches;
mod web;

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;
use std::{env, io};

use anyhow::Result;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, UdpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::switches::Switches;

const HTTP_PORT: u16 = 8080;
const HTTPS_PORT: u16 = 8443;
const ECHO_PORT: u16 = 9000;
const SWITCHED_TCP_PORT: u16 = 9001;
const GRPC_PORT: u16 = 9090;

fn env_number(variable: &str) -> u16 {
    env::var(variable)
        .ok()
        .and_then(|value| value.parse().ok())
        .unwrap_or_default()
}

fn address(port: u16) -> SocketAddr {
    let any: IpAddr = if Path::new("/proc/sys/net/ipv6").exists() {
        [0u8; 16].into()
    } else {
        [0u8; 4].into()
    };
    SocketAddr::new(any, port + env_number("PORT_OFFSET"))
}

fn hostname() -> String {
    nix::unistd::gethostname()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn greeting(client: SocketAddr) -> String {
    format!("{} {}\n", hostname(), client.ip().to_canonical())
}

async fn echo_tcp(listener: TcpListener) -> Result<()> {
    loop {
        let (mut stream, client) = listener.accept().await?;
        tokio::spawn(async move {
            stream.write_all(greeting(client).as_bytes()).await?;
            let (mut from, mut to) = stream.split();
            tokio::io::copy(&mut from, &mut to).await?;
            io::Result::Ok(())
        });
    }
}

async fn echo_udp(socket: UdpSocket) -> Result<()> {
    let mut buffer = vec![0; 65536];
    loop {
        let (length, client) = socket.recv_from(&mut buffer).await?;
        if let Err(error) = socket
            .send_to(
                &[greeting(client).as_bytes(), &buffer[..length]].concat(),
                client,
            )
            .await
        {
            eprintln!("cannot answer {client}: {error}");
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let (reporter, health) = tonic_health::server::health_reporter();
    let switches = Switches::new(reporter);
    for name in env::args().skip(1) {
        switches.set(&name, true).await?;
    }
    let tcp = TcpListener::bind(address(ECHO_PORT)).await?;
    let udp = UdpSocket::bind(address(ECHO_PORT)).await?;
    if let Ok(path) = env::var("SOCKETS") {
        sockets::serve(&path)?;
    }
    tokio::select! {
        result = tonic::transport::Server::builder().serve(address(GRPC_PORT), health) => Ok(result?),
        result = web::serve(switches) => result,
        result = echo_tcp(tcp) => result,
        result = echo_udp(udp) => result,
        () = async {
            terminate.recv().await;
            tokio::time::sleep(Duration::from_secs(env_number("LINGER").into())).await;
        } => Ok(()),
    }
}
