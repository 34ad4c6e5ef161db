//! Hands out new sockets, so that a test can be a client in this process's network namespace and cgroup.
//!
//! A request is three bytes: the arguments of socket(2), except that a protocol of 255 stands for MPTCP.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::net::{
    self, AddressFamily, Protocol, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType,
};

/// `IPPROTO_MPTCP` is 262, which does not fit in a byte.
const MPTCP_PROTOCOL_BYTE: u8 = 255;

pub fn serve(path: &str) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    std::thread::spawn(move || {
        for error in listener
            .incoming()
            .filter_map(|request| request.and_then(send_socket).err())
        {
            eprintln!("cannot hand out a socket: {error}");
        }
    });
    Ok(())
}

fn send_socket(mut stream: UnixStream) -> io::Result<()> {
    let mut request = [0; 3];
    stream.read_exact(&mut request)?;
    let [family, kind, protocol] = request;
    let protocol = match protocol {
        MPTCP_PROTOCOL_BYTE => Some(net::ipproto::MPTCP),
        number => NonZero::new(number.into()).map(Protocol::from_raw),
    };
    let socket = net::socket(
        AddressFamily::from_raw(family.into()),
        SocketType::from_raw(kind.into()),
        protocol,
    )?;
    let sockets = [socket.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    net::sendmsg(
        stream,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::empty(),
    )?;
    Ok(())
}
