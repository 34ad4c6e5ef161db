//! A minimal HTTP client for the test server.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::{lab, seconds};

/// Returns the body of a 200 response. It opens a new connection from the hub, or from the node when inside
/// `Node::in_netns`.
pub fn http_get(address: SocketAddr, path: &str) -> io::Result<String> {
    lab::enter_network();
    let mut stream = TcpStream::connect_timeout(&address, seconds(5))?;
    stream.set_read_timeout(Some(seconds(20)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    match reply.split_once("\r\n\r\n") {
        Some((head, body)) if head.split(' ').nth(1) == Some("200") => Ok(body.to_owned()),
        _ => Err(io::Error::other(reply)),
    }
}
