//! Binding the ports, and opening them.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket};

use super::connection::Protocol;
use super::tls::Tls;
use crate::base::Options;

/// TCP probes a silent peer after a minute, and gives it up after another.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 6;

/// A port that is bound, so that one in use fails at once, and takes no connection yet.
pub struct BoundPort<'a> {
    name: &'static str,
    address: &'a (String, u16),
    socket: TcpSocket,
    protocol: Protocol,
    tls: Option<Tls>,
}

pub struct Port {
    pub name: &'static str,
    pub address: SocketAddr,
    pub listener: TcpListener,
    pub protocol: Protocol,
    pub tls: Option<Tls>,
}

/// Binds each port that is on.
pub fn bind_all(options: &Options) -> Result<Vec<BoundPort<'_>>, String> {
    let tls =
        |files: &Option<_>, protocol| files.as_ref().map(|it| Tls::new(it, protocol)).transpose();
    let mut ports = Vec::new();
    for (name, address, tls, protocol) in [
        ("HTTP", &options.http, tls(&options.http_tls, "http/1.1")?, Protocol::Http),
        ("gRPC", &options.grpc, tls(&options.grpc_tls, "h2")?, Protocol::Grpc),
        ("metrics", &options.metrics, None, Protocol::Metrics),
    ] {
        let Some(address) = address else { continue };
        let socket = bind(&address.0, address.1).map_err(|it| refusal(name, address, it))?;
        ports.push(BoundPort { name, address, socket, protocol, tls });
    }
    Ok(ports)
}

impl BoundPort<'_> {
    pub fn listen(self) -> Result<Port, String> {
        let Self { name, address, socket, protocol, tls } = self;
        let refuse = |error| refusal(name, address, error);
        let listener = socket.listen(4096).map_err(refuse)?;
        Ok(Port { name, address: listener.local_addr().map_err(refuse)?, listener, protocol, tls })
    }
}

impl Port {
    /// A line for the person who started the server.
    pub fn banner(&self) -> String {
        let Self { name, address, .. } = self;
        let hint = format!(" (this machine only; see --{}-address)", name.to_lowercase());
        let hint = if address.ip().is_loopback() { &hint } else { "" };
        let secured = if self.tls.is_some() { " with TLS" } else { "" };
        format!("Serving {name} on {address}{secured}{hint}\n")
    }
}

fn refusal(name: &str, (host, port): &(String, u16), error: io::Error) -> String {
    format!("cannot serve {name} on {host}:{port}: {error}")
}

/// Connections inherit the socket's options.
fn bind(host: &str, port: u16) -> io::Result<TcpSocket> {
    let address = (host.trim_matches(['[', ']']), port).to_socket_addrs()?.min();
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_keepalive(true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
    socket.bind(address).map(|()| socket)
}
