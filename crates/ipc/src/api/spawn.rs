//! Passing an arena and its queues to another program.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::{env, fs};

use rustix::io::{FdFlags, fcntl_setfd};
use tensorferry_core::process::locked;
use tensorferry_core::{Error, Result, Tensor, Wait};

use super::Arena;
use crate::channel::Queue;
use crate::join::{RedeemedTicket, Ticket};
use crate::layout::Kind;
use crate::message::View;
use crate::storage::{VersionView, unwritten_hold};
use crate::sys::Bytes;

const VARIABLE: &str = "TENSORFERRY_QUEUE";

impl Ticket {
    /// Leases a slot.
    pub fn new(arena: &Arena) -> Result<Self> {
        Self::issue(&arena.member)
    }

    /// Holds a queue of the ticket's arena, and returns the number for [`RedeemedTicket::queue`].
    pub fn carry_queue(&self, queue: &Queue) -> Result<u32> {
        self.carry(queue.hold())
    }

    /// Like [`Self::carry_tensor`], for [`RedeemedTicket::stored`]. `None` unless the tensor is a
    /// stored one of `arena` that this process has not written.
    pub fn carry_stored(&self, arena: &Arena, tensor: &Tensor) -> Result<Option<Vec<u8>>> {
        let Some((hold, offset)) = unwritten_hold(&arena.member, tensor) else { return Ok(None) };
        let mut bytes = Bytes::new();
        // As with a pickled copy, the receiver may write its own.
        View { read_only: false, ..View::within(self.carry(&hold)?, offset, tensor) }
            .write(&mut bytes);
        Ok(Some(bytes.into_vec()))
    }
}

impl RedeemedTicket {
    /// The arena.
    pub fn arena(&self) -> Arena {
        Arena { member: self.member.clone() }
    }

    /// A stored tensor that the ticket carries, copy-on-write.
    pub fn stored(&self, mut bytes: &[u8]) -> Result<Tensor> {
        let view = View::read(&mut bytes)?;
        let hold = self.take(view.block.unwrap_or(0), &[Kind::Data])?;
        let mut version = VersionView::new(&self.member, std::slice::from_ref(&hold));
        view.over(version.storage(hold, Wait::FOREVER)?)
    }

    /// A queue that the ticket carries.
    pub fn queue(&self, number: u32) -> Result<Queue> {
        Queue::from_hold(self.take(number, &[Kind::Queue])?)
    }
}

impl Queue {
    /// Starts a program, in Rust or Python, that gets this queue from [`Queue::inherited`].
    /// Further queues can then be sent through this one.
    pub fn spawn(&self, mut command: Command) -> Result<Child> {
        let ticket = Ticket::new(&self.arena())?;
        let fd = ticket.fd().as_raw_fd();
        let inode = rustix::fs::fstat(ticket.fd()).map_err(Error::os("identify a ticket"))?.st_ino;
        let (number, queue) = (ticket.number(), ticket.carry_queue(self)?);
        command.env(VARIABLE, format!("{fd}:{inode}:{number}:{queue}"));
        // SAFETY: the ticket keeps the descriptor open, and `fcntl` may be called after a fork.
        unsafe {
            command
                .pre_exec(move || Ok(fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::empty())?));
        }
        command.spawn().map_err(Error::os("start the program"))
    }

    /// The queue that this program was started with by [`Queue::spawn`]. It can be taken once.
    pub fn inherited() -> Result<Self> {
        static TAKEN: Mutex<bool> = Mutex::new(false);
        let missing = || {
            let text = "no queue to inherit: this program was not started by Queue::spawn, or has \
                        taken its queue already";
            Error::Invalid(text.into())
        };
        let text = env::var(VARIABLE).unwrap_or_default();
        let numbers: Vec<u32> = text.split(':').map_while(|part| part.parse().ok()).collect();
        let mut taken = locked(&TAKEN);
        let (&[fd, inode, ticket, queue], false) = (numbers.as_slice(), *taken) else {
            return Err(missing());
        };
        // Our own children inherit the variable too, and there the number may be any file's.
        let file = fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        if *file != *format!("socket:[{inode}]") {
            return Err(missing());
        }
        *taken = true;
        // SAFETY: the descriptor is open, was left to us by `spawn`, and is taken only once.
        RedeemedTicket::new(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }, ticket)?.queue(queue)
    }
}
