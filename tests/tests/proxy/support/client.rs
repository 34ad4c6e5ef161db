//! Clients in pods, on nodes and outside the cluster. A socket is created in the client's network namespace and passed
//! to the test, which uses it.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use blackbox::{Node, eventually, lab, seconds, wait_for, wait_for_prerequisite};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketFlags,
    SocketType,
};

use super::TestServer;

/// Just below the first SYN retransmission, so that one lost packet is a failure. The kernel answers a SYN, so a slow
/// server does not matter.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(950);
const ANSWER_TIMEOUT: Duration = seconds(30);

#[derive(Clone, Debug)]
pub enum Client {
    /// In the hub's network namespace, so neither a pod nor a node.
    External,
    /// In the network namespace and cgroup of the test server that listens on this Unix socket.
    ViaTestServer(String),
}

/// The test server's first line: its host name, and the source IP that it sees.
#[derive(Debug, PartialEq, Eq)]
pub struct Greeting {
    pub server: String,
    pub client: IpAddr,
}

impl Greeting {
    fn parse(line: &str) -> io::Result<Self> {
        let reply = || {
            let (server, client) = line.lines().next()?.split_once(' ')?;
            Some(Self {
                server: server.into(),
                client: client.parse().ok()?,
            })
        };
        reply().ok_or_else(|| io::Error::other(format!("{line:?} is no greeting")))
    }
}

pub fn read_greeting(stream: &TcpStream) -> io::Result<Greeting> {
    let mut line = String::new();
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    BufReader::new(stream).read_line(&mut line)?;
    Greeting::parse(&line)
}

impl Client {
    pub fn socket(&self, peer: IpAddr, kind: SocketType, protocol: u8) -> OwnedFd {
        let family = if peer.is_ipv4() {
            AddressFamily::INET
        } else {
            AddressFamily::INET6
        };
        let Self::ViaTestServer(path) = self else {
            lab::enter_network();
            let protocol = std::num::NonZero::new(protocol.into()).map(net::Protocol::from_raw);
            return net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol)
                .expect("a socket");
        };
        let mut server = wait_for("the test server to listen", || {
            UnixStream::connect(path).ok()
        });
        server
            .write_all(&[family.as_raw() as u8, kind.as_raw() as u8, protocol])
            .expect("a running test server");
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            server,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
        .expect("an answer");
        let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = control.drain().next() else {
            panic!("no socket came")
        };
        sockets.next().expect("a socket")
    }

    pub fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        Self::connect_socket(self.socket(address.ip(), SocketType::STREAM, 0), address)
    }

    /// Give a port below the ephemeral range, so that no parallel test holds it.
    #[track_caller]
    pub fn connects_from(&self, source: SocketAddr, address: SocketAddr) -> bool {
        let socket = self.socket(source.ip(), SocketType::STREAM, 0);
        // The last attempt's socket may outlive its close: in the test server that passed it, or in a child that another
        // test has forked and that has not yet called exec.
        wait_for_prerequisite(&format!("the port of {source}"), || {
            match net::bind(&socket, &source) {
                Ok(()) => Some(()),
                Err(rustix::io::Errno::ADDRINUSE) => None,
                Err(error) => panic!("cannot bind {source}: {error}"),
            }
        });
        Self::connect_socket(socket, address).is_ok()
    }

    pub fn connect_socket(socket: OwnedFd, address: SocketAddr) -> io::Result<TcpStream> {
        Self::connect_within(CONNECT_TIMEOUT, socket, address)
    }

    fn connect_within(
        timeout: Duration,
        socket: OwnedFd,
        address: SocketAddr,
    ) -> io::Result<TcpStream> {
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
        // Close with a reset, so that no port stays in TIME_WAIT.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        match net::connect(&socket, &address) {
            // A thread that is scheduled only after the timeout also gets EINPROGRESS, even if the handshake succeeded
            // at once.
            Err(rustix::io::Errno::INPROGRESS) if connected_at_first_try(&socket) => {}
            Err(rustix::io::Errno::INPROGRESS) => return Err(ErrorKind::TimedOut.into()),
            outcome => outcome?,
        }
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(ANSWER_TIMEOUT))?;
        Ok(socket.into())
    }

    pub fn request(&self, address: SocketAddr) -> io::Result<Greeting> {
        read_greeting(&self.connect(address)?)
    }

    /// A UDP socket, which keeps its port and so its conntrack entry.
    pub fn udp_flow(&self, address: SocketAddr) -> UdpFlow {
        let socket = UdpSocket::from(self.socket(address.ip(), SocketType::DGRAM, 0));
        socket.connect(address).expect("a route");
        UdpFlow(socket)
    }

    /// Waits until new connections reach all of these servers, and no other.
    #[track_caller]
    pub fn until_served_by(&self, address: SocketAddr, servers: &[&TestServer]) {
        let wanted: BTreeSet<_> = servers.iter().map(|server| server.name.clone()).collect();
        let mut reported = BTreeSet::new();
        eventually(
            &format!("{self:?} to reach just {wanted:?} at {address}"),
            || {
                let mut seen = BTreeSet::new();
                let only_wanted = (0..40).all(|_| {
                    seen.insert(
                        self.request(address)
                            .map_or_else(|error| error.to_string(), |reply| reply.server),
                    );
                    seen.is_subset(&wanted)
                });
                if seen != reported {
                    println!("{address}: {seen:?}");
                }
                reported = seen;
                only_wanted && reported == wanted
            },
        );
    }

    /// The address that `server`, the only one behind `address`, sees this client come from.
    #[track_caller]
    pub fn source_ip_seen_by(&self, address: SocketAddr, server: &TestServer) -> IpAddr {
        self.until_served_by(address, &[server]);
        self.request(address).expect("an answer").client
    }

    pub fn fails_with(&self, address: SocketAddr, kind: ErrorKind) -> bool {
        self.connect(address)
            .is_err_and(|error| error.kind() == kind)
    }

    /// Waits until connections are refused. The timeout allows for retransmissions, since the kernel may ignore an ICMP
    /// error for the first SYN.
    #[track_caller]
    pub fn until_refused(&self, address: SocketAddr) {
        eventually(&format!("{address} to refuse {self:?}"), || {
            let outcome = Self::connect_within(
                seconds(4),
                self.socket(address.ip(), SocketType::STREAM, 0),
                address,
            );
            outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        });
    }

    /// Waits until connections time out. That is also so before the address has any rules, so first check that it is
    /// served.
    #[track_caller]
    pub fn until_dropped(&self, address: SocketAddr) {
        eventually(&format!("{address} to drop {self:?}"), || {
            self.fails_with(address, ErrorKind::TimedOut)
        });
    }

    /// Waits until a new connection is, or is not, translated by the node's packet rules.
    #[track_caller]
    pub fn until_translated(&self, node: &Node, address: SocketAddr, translated: bool) {
        eventually(
            &format!("NAT of {self:?} to {address} to be {translated}"),
            || {
                self.connect(address)
                    .is_ok_and(|stream| Self::is_translated(node, &stream) == translated)
            },
        );
    }

    /// Whether the connection went through packet NAT: conntrack's original destination is then the socket's peer
    /// address.
    #[track_caller]
    pub fn is_translated(node: &Node, stream: &TcpStream) -> bool {
        read_greeting(stream).expect("an answer");
        let local = stream.local_addr().expect("an address");
        let peer = stream.peer_addr().expect("a peer");
        let source = local.ip().to_canonical();
        let port = local.port();
        let entries = node.sh(&format!(
            "conntrack -L -p tcp --orig-src {source} --orig-port-src {port} --state ESTABLISHED"
        ));
        assert!(!entries.is_empty(), "conntrack has not seen {local}");
        entries.contains(&format!("dst={} sport={port} ", peer.ip().to_canonical()))
    }
}

pub struct UdpFlow(UdpSocket);

impl UdpFlow {
    /// Sends a datagram, and checks that it comes back whole.
    pub fn exchange(&self, length: usize) -> io::Result<Greeting> {
        let payload: String = std::iter::repeat_with(fastrand::lowercase)
            .take(length)
            .collect();
        let mut buffer = vec![0; length + 100];
        self.0.set_read_timeout(Some(seconds(1)))?;
        self.0.send(payload.as_bytes())?;
        loop {
            let received = self.0.recv(&mut buffer)?;
            // Anything else is a late answer to an earlier datagram.
            if let Some(greeting) =
                String::from_utf8_lossy(&buffer[..received]).strip_suffix(&payload)
            {
                return Greeting::parse(greeting);
            }
        }
    }

    #[track_caller]
    pub fn until_served_by(&self, server: &TestServer) {
        let what = format!(
            "the flow to {:?} to reach {}",
            self.0.peer_addr(),
            server.name
        );
        eventually(&what, || {
            self.exchange(20)
                .is_ok_and(|reply| reply.server == server.name)
        });
    }
}

fn connected_at_first_try(socket: &OwnedFd) -> bool {
    use nix::{getsockopt_impl, libc, sockopt_impl};
    sockopt_impl!(
        TcpInfo,
        GetOnly,
        libc::IPPROTO_TCP,
        libc::TCP_INFO,
        [u32; 26]
    );
    // `tcpi_total_retrans` is the last field of the part of `tcp_info` that every kernel has.
    net::getpeername(socket).is_ok()
        && nix::sys::socket::getsockopt(socket, TcpInfo)
            .is_ok_and(|[.., retransmissions]| retransmissions == 0)
}
