//! What tells the server to stop, to open its files again, or to log its workers' stacks.

use std::io::{self, IsTerminal};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::UnboundedReceiver;

pub enum Signals {
    /// For a program of its own.
    Caught {
        terminate: Signal,
        interrupt: Signal,
        hangup: Signal,
        user: Signal,
        has_terminal: bool,
    },
    /// The program that it is a part of.
    Embedded(UnboundedReceiver<()>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Demand {
    /// From a supervisor, which may send it any number of times.
    Terminate,
    /// From a person or the embedding program. A second one stops the server without draining.
    Interrupt,
    Reopen,
    LogStacks,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self::Caught {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
            user: signal(SignalKind::user_defined1())?,
            has_terminal: io::stdout().is_terminal(),
        })
    }

    pub async fn next(&mut self) -> Demand {
        let (terminate, interrupt, hangup, user, has_terminal) = match self {
            Self::Caught { terminate, interrupt, hangup, user, has_terminal } => {
                (terminate, interrupt, hangup, user, *has_terminal)
            }
            Self::Embedded(stops) => return (stops.recv().await, Demand::Interrupt).1,
        };
        tokio::select! {
            _ = terminate.recv() => Demand::Terminate,
            _ = interrupt.recv() => Demand::Interrupt,
            _ = user.recv() => Demand::LogStacks,
            // A terminal that has been closed no longer counts as one.
            _ = hangup.recv() => match has_terminal && !io::stdout().is_terminal() {
                true => Demand::Terminate,
                false => Demand::Reopen,
            },
        }
    }
}
