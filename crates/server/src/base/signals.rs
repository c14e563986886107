//! What tells the server to stop.

use std::io::{self, Write};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;

/// What stops the server.
pub enum Signals {
    /// SIGTERM and SIGINT, if it is a program of its own.
    Caught([Signal; 2]),
    /// The program that it is a part of.
    Embedded(UnboundedReceiver<()>),
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self::Caught([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        match self {
            Self::Caught([terminate, interrupt]) => tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            },
            Self::Embedded(stops) => _ = stops.recv().await,
        }
    }

    /// The signal to stop without draining. Supervisors may send SIGTERM any number of times.
    pub async fn next_urgent(&mut self) {
        match self {
            Self::Caught([_, interrupt]) => _ = interrupt.recv().await,
            Self::Embedded(stops) => _ = stops.recv().await,
        }
    }

    /// Prints for the person who started the program, wherever the log goes.
    pub fn announce(&self, text: &str) {
        if let Self::Caught(_) = self {
            let _ = writeln!(io::stdout(), "{text}");
        }
    }
}
