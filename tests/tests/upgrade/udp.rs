//! A UDP flow in constant use, since conntrack forgets an idle one.

use std::net::{SocketAddr, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use blackbox::{seconds, wait_for};
use rustix::net::SocketType;

use crate::support::Client;

const SEND_INTERVAL: Duration = Duration::from_millis(200);
/// Long enough that only a lost datagram times out.
const ANSWER_TIMEOUT: Duration = seconds(30);

pub struct ContinuousUdpFlow {
    address: SocketAddr,
    /// For each datagram, the server that answered or the error.
    answers: Receiver<Result<String, String>>,
}

impl ContinuousUdpFlow {
    /// Returns once the flow has a backend. It ends when dropped.
    pub fn start(client: &Client, address: SocketAddr) -> Self {
        let socket = UdpSocket::from(client.socket(address.ip(), SocketType::DGRAM, 0));
        socket.connect(address).expect("a route");
        socket
            .set_read_timeout(Some(ANSWER_TIMEOUT))
            .expect("a timeout");
        exchange(&socket).expect("a first answer");
        let (sender, answers) = mpsc::channel();
        thread::spawn(move || {
            while sender.send(exchange(&socket)).is_ok() {
                thread::sleep(SEND_INTERVAL);
            }
        });
        Self { address, answers }
    }

    /// Checks every answer since the last call, and waits for one more.
    pub fn assert_only_served_by(&self, server: &str) {
        let mut answers: Vec<_> = self.answers.try_iter().collect();
        answers.push(wait_for("a UDP answer", || self.answers.try_recv().ok()));
        for answer in answers {
            assert_eq!(answer.as_deref(), Ok(server), "UDP to {}", self.address);
        }
    }
}

fn exchange(socket: &UdpSocket) -> Result<String, String> {
    let mut buffer = [0; 200];
    let received = socket.send(b"?").and_then(|_| socket.recv(&mut buffer));
    let length = received.map_err(|error| error.to_string())?;
    let greeting = String::from_utf8_lossy(&buffer[..length]);
    let (server, _) = greeting.split_once(' ').ok_or("no greeting")?;
    Ok(server.into())
}
