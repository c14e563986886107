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

/// It is bound, so that one in use fails at once. It takes connections once it has a listener.
pub struct Port<S = TcpSocket> {
    pub name: &'static str,
    pub address: SocketAddr,
    pub socket: S,
    pub protocol: Protocol,
    pub tls: Option<Tls>,
    /// Whether other servers may have it too.
    pub is_shared: bool,
}

pub type OpenPort = Port<TcpListener>;

/// Binds each port that is on.
pub fn bind_all(options: &Options) -> Result<Vec<Port>, String> {
    let tls =
        |files: &Option<_>, protocol| files.clone().map(|it| Tls::new(it, protocol)).transpose();
    let (http_tls, grpc_tls) = (tls(&options.http_tls, "http/1.1")?, tls(&options.grpc_tls, "h2")?);
    let mut ports = Vec::new();
    for (name, address, tls, protocol, is_shared) in [
        ("HTTP", &options.http, http_tls, Protocol::Http, options.reuse_http_port),
        ("gRPC", &options.grpc, grpc_tls, Protocol::Grpc, options.reuse_grpc_port),
        ("metrics", &options.metrics, None, Protocol::Metrics, false),
    ] {
        let Some((host, port)) = address else { continue };
        let refuse = |error| format!("cannot serve {name} on {host}:{port}: {error}");
        let socket = bind(host, *port, is_shared).map_err(refuse)?;
        let address = socket.local_addr().map_err(refuse)?;
        ports.push(Port { name, address, socket, protocol, tls, is_shared });
    }
    Ok(ports)
}

impl Port {
    pub fn listen(self) -> Result<OpenPort, String> {
        let Self { name, address, socket, protocol, tls, is_shared } = self;
        let socket =
            socket.listen(4096).map_err(|it| format!("cannot serve {name} on {address}: {it}"))?;
        Ok(Port { name, address, socket, protocol, tls, is_shared })
    }

    /// A line for the person who started the server.
    pub fn banner(&self) -> String {
        let Self { name, address, .. } = self;
        let hint = format!(" (this machine only; see --{}-address)", name.to_lowercase());
        let hint = if address.ip().is_loopback() { &hint } else { "" };
        let secured = if self.tls.is_some() { " with TLS" } else { "" };
        format!("Serving {name} on {address}{secured}{hint}\n")
    }
}

/// Connections inherit the socket's options.
fn bind(host: &str, port: u16, is_shared: bool) -> io::Result<TcpSocket> {
    let address = (host.trim_matches(['[', ']']), port).to_socket_addrs()?.min();
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(is_shared)?;
    socket.set_keepalive(true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
    socket.bind(address).map(|()| socket)
}
