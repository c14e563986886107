//! Passing an arena, and blocks of it, to a process that does not inherit our memory.
//!
//! A ticket is a slot leased in advance. It holds the blocks while they travel, and its locked
//! descriptor travels with them: whoever dies on the way, the slot is reaped like any other. That
//! descriptor and the arena's sockets wait in a new socket, so that there is only one to pass on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result, Tensor, Wait};

use super::answer_client;
use crate::layout::{Block, FdStore, Kind, MemberId, Region, Role};
use crate::member::{Answer, Hold, Member, Members};
use crate::message::View;
use crate::storage::{hold_of, into_storage, offer_loan};
use crate::sys::{Bytes, FileDescription, fd_passing};

/// How long children may leave their tickets untaken, while that stops us from making another.
const TAKING_TIMEOUT: Duration = Duration::from_secs(10);
const TAKING_INTERVAL: Duration = Duration::from_millis(5);

/// The sending side. Drop it once the descriptor has been passed on.
pub struct Ticket {
    member: Arc<Member>,
    socket: OwnedFd,
    id: MemberId,
}

impl Ticket {
    pub(crate) fn issue(member: &Arc<Member>) -> Result<Self> {
        Self::issue_within(member, TAKING_TIMEOUT)
    }

    pub(super) fn issue_within(member: &Arc<Member>, timeout: Duration) -> Result<Self> {
        member.id()?;
        let description = member.reopen_file()?;
        let (FdStore { reader, writer }, listener) =
            (&member.region.fd_store, member.listener.get());
        let failed = Error::os("make a ticket to an arena");
        let (socket, sender) = fd_passing::pair().map_err(&failed)?;
        let id = member.lease_for_child(&description, Role::Proxy)?;
        let mut contents = vec![description.0.as_fd(), reader.get()?, writer.get()?];
        contents.extend(listener.map(|listener| listener.socket.get()).transpose()?);
        let (pair, numbers) = ((socket.as_fd(), sender.as_fd()), [listener.is_some().into()]);
        let wait = Wait::at_most(timeout);
        loop {
            match fd_passing::send_leaving_room(pair, &numbers, &contents) {
                Ok(()) => return Ok(Self { member: member.clone(), socket, id }),
                Err(Errno::TOOMANYREFS) if wait.next_sleep().is_some() => {
                    thread::sleep(TAKING_INTERVAL);
                }
                Err(error @ Errno::TOOMANYREFS) => {
                    let action = "pass an arena to a process, since this user has as many \
                                  descriptors on their way to others as ulimit -n allows";
                    return Err(Error::os(action)(error));
                }
                Err(error) => return Err(failed(error)),
            }
        }
    }

    /// The descriptor for [`RedeemedTicket::new`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The number for [`RedeemedTicket::new`].
    pub fn number(&self) -> u32 {
        self.id.0
    }

    /// Holds a loan, or a tensor of the ticket's arena, and returns the bytes for
    /// [`RedeemedTicket::tensor`]. A ticket has no fence: the caller first waits for it to be
    /// written.
    pub fn carry_tensor(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let member = &self.member;
        let (hold, offset) = (offer_loan(member, tensor, Wait::FOREVER)?)
            .or_else(|| hold_of(member, tensor))
            .ok_or_else(|| Error::Invalid(format!("{tensor:?} is not in the ticket's arena")))?;
        let mut bytes = Bytes::new();
        View::within(self.carry(&hold)?, offset, tensor).write(&mut bytes);
        Ok(bytes.into_vec())
    }

    pub(crate) fn carry(&self, hold: &Hold) -> Result<u32> {
        self.member.check_same(&hold.member)?;
        let block = hold.block()?;
        grant(block, self.id);
        Ok(hold.id)
    }
}

/// The receiving side. Dropping it ends the ticket, and its holds, for everyone.
pub struct RedeemedTicket {
    pub(crate) member: Arc<Member>,
    description: FileDescription,
    slot: usize,
}

impl RedeemedTicket {
    /// Joins the ticket's arena.
    pub fn new(socket: OwnedFd, number: u32) -> Result<Self> {
        Self::redeem(socket, number, Some(answer_client))
    }

    /// With no `answer`, the caller must accept at the arena's name by itself.
    pub(super) fn redeem(socket: OwnedFd, number: u32, answer: Option<Answer>) -> Result<Self> {
        // A child forked meanwhile would keep the arena's name, and not answer to it.
        let mut members = Members::lock();
        let datagram = fd_passing::receive(socket, RecvFlags::empty()).ok();
        let mut datagram = datagram.filter(|it| !it.numbers.is_empty()).ok_or_else(used_up)?;
        let listener = datagram.descriptors.pop_if(|_| datagram.numbers[0] != 0);
        let [ticket, reader, writer] = (datagram.descriptors.try_into())
            .map_err(|_| Error::os("take a ticket to an arena")(Errno::MFILE))?;
        let fd_store = FdStore::from_ends(reader, writer)?;
        let region = Region::open(FileDescription::reopen(ticket.as_fd())?.0, fd_store)?;
        let id = MemberId(number);
        let slot = id.slot().filter(|_| region.members().lives(id)).ok_or_else(used_up)?;
        let member = members.join(region, id)?;
        listener.map(|listener| member.listen_on(listener, answer)).transpose()?;
        Ok(Self { member, description: FileDescription(ticket), slot })
    }

    /// A tensor that the ticket carries.
    pub fn tensor(&self, mut bytes: &[u8]) -> Result<Tensor> {
        let view = View::read(&mut bytes)?;
        let hold = self.take(view.block.unwrap_or(0), &[Kind::Data, Kind::Loan])?;
        view.over(into_storage(hold)?)
    }

    pub(crate) fn take(&self, id: u32, kinds: &[Kind]) -> Result<Hold> {
        let member = &self.member;
        let (block, ours) = (member.region.block(id)?, member.id()?);
        if !block.is_held_by(self.slot) || !kinds.contains(&block.kind()) {
            return Err(used_up());
        }
        Ok(Hold::new(member, block, || grant(block, ours)))
    }
}

impl Drop for RedeemedTicket {
    fn drop(&mut self) {
        // Closing would not do: a process that was forked meanwhile has the description too.
        self.description.unlock(self.slot);
    }
}

fn grant(block: Block, id: MemberId) {
    if let Some(slot) = id.slot() {
        block.grant(slot);
    }
}

fn used_up() -> Error {
    Error::Arena("this ticket to an arena was used already, or is for something else".into())
}
