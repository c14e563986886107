//! Bringing another process into an arena, by a ticket or by name.

mod keeper;
mod rendezvous;
mod ticket;

pub use keeper::{
    Linger, change_linger, ensure_keeper, note_read, run_keeper, set_keeper_command, set_linger,
};
pub use rendezvous::{answer_client, listen_at, open_named};
pub use ticket::{RedeemedTicket, Ticket};
