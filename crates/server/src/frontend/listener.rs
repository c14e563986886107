//! Accepting connections, and handing each to its protocol.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tokio::net::TcpStream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::connection::{Protocol, Socket};
use super::connection_table::ConnectionTable;
use super::ports::OpenPort;
use super::tls::{Connection, Tls};
use super::{grpc, http};
use crate::base::{Level, Throttle};
use crate::service::Service;

const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// A request that was sent just before the server began to drain has this long to be read.
const DRAIN_INTERVAL: Duration = Duration::from_millis(25);

/// Free heap goes back to the system after this much traffic, once there is little of it.
const TRIM_THRESHOLD: u64 = 1 << 20;
const QUIET_TRAFFIC: u64 = 16 << 10;
const QUIET_TIME: Duration = Duration::from_secs(1);

/// Ends when the server drains and the last connection has closed.
pub async fn serve(service: Arc<Service>, mut opened: UnboundedReceiver<OpenPort>) {
    let mut ports = Vec::new();
    let (mut table, error_log) = (ConnectionTable::new(service.clone()), Throttle::default());
    let mut draining = service.shared.shutdown.draining.subscribe();
    let mut closing = pin!(async {
        let _ = draining.wait_for(|&draining| draining).await.map(drop);
        sleep(DRAIN_INTERVAL).await;
    });
    let (mut sweeps, mut trimmer) = (interval(SWEEP_INTERVAL), Trimmer::default());
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            accepted = accept(&mut ports) => match accepted {
                Ok(accepted) => start(&service, &mut table, accepted),
                Err(error) => {
                    if error_log.is_due() {
                        let message = format_args!("cannot accept a connection: {error}");
                        service.shared.log.write(Level::Warning, message);
                    }
                    sleep(DRAIN_INTERVAL).await;
                }
            },
            Some(port) = opened.recv() => ports.push(port),
            _ = sweeps.tick() => {
                let trim = service.shared.options.trim_heap;
                if trimmer.is_due(table.sweep(false)) && let Some(trim) = trim {
                    task::spawn_blocking(trim);
                }
            }
            () = &mut closing => break,
        }
    }
    // Closing a port resets the connections that wait on it.
    while let Some(Ok(accepted)) = task::unconstrained(accept(&mut ports)).now_or_never() {
        start(&service, &mut table, accepted);
    }
    drop(ports);
    loop {
        table.sweep(true);
        if table.is_empty() {
            return;
        }
        sleep(DRAIN_INTERVAL).await;
    }
}

type Accepted = (TcpStream, SocketAddr, Protocol, Option<Tls>);

fn start(
    service: &Arc<Service>,
    table: &mut ConnectionTable,
    (stream, peer, protocol, tls): Accepted,
) {
    if let Some(activity) = table.admit(protocol) {
        tokio::spawn(serve_connection(
            service.clone(),
            Socket(stream, activity),
            peer,
            protocol,
            tls,
        ));
    }
}

async fn accept(ports: &mut [OpenPort]) -> io::Result<Accepted> {
    // A flood on one port must not starve the next.
    ports.rotate_left(ports.len().min(1));
    poll_fn(|context| {
        for port in &*ports {
            if let Poll::Ready((stream, peer)) = port.socket.poll_accept(context)? {
                let _ = stream.set_nodelay(true);
                return Poll::Ready(Ok((stream, peer, port.protocol, port.tls.clone())));
            }
        }
        Poll::Pending
    })
    .await
}

async fn serve_connection(
    service: Arc<Service>,
    socket: Socket,
    peer: SocketAddr,
    protocol: Protocol,
    tls: Option<Tls>,
) {
    let activity = socket.1.clone();
    let connection: Connection = match tls {
        None => Box::new(socket),
        Some(tls) => match activity.run(&mut Box::pin(tls.accept(socket))).await {
            Ok(Ok(connection)) => connection,
            // Probes of the port fail so too, all day.
            Ok(Err(cause)) => {
                let message = format_args!("a TLS handshake failed: {cause}");
                return service.shared.log.write(Level::Verbose, message);
            }
            Err(_) => return,
        },
    };
    match protocol {
        Protocol::Http | Protocol::Metrics => {
            http::serve(connection, peer, protocol, service, activity).await
        }
        // Its state is large, and would be in every connection's task.
        Protocol::Grpc => Box::pin(grpc::serve(connection, peer, service, activity)).await,
    }
}

/// Says when a burst of traffic is over.
#[derive(Default)]
struct Trimmer {
    untrimmed: u64,
    quiet_since: Option<Instant>,
}

impl Trimmer {
    fn is_due(&mut self, traffic: u64) -> bool {
        self.untrimmed += traffic;
        if traffic > QUIET_TRAFFIC {
            self.quiet_since = None;
        }
        let is_quiet = self.quiet_since.get_or_insert_with(Instant::now).elapsed() > QUIET_TIME;
        let is_due = is_quiet && self.untrimmed > TRIM_THRESHOLD;
        if is_due {
            self.untrimmed = 0;
        }
        is_due
    }
}
