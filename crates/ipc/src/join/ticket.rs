//! Passing an arena, and blocks of it, to a process that does not inherit our memory.
//!
//! A ticket is a slot leased in advance. It holds the blocks while they travel, and its locked
//! descriptor travels with them: whoever dies on the way, the slot is reaped like any other. That
//! descriptor, the descriptor store's and the listener's wait in a socket, so that there is only one to pass on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result, Tensor, Wait};

use crate::layout::block::Kind;
use crate::layout::fd_store::FdStore;
use crate::layout::member_table::{MemberId, MemberTable, Role};
use crate::layout::region::Region;
use crate::member::hold::Hold;
use crate::member::state::{Member, Members};
use crate::message::builder::{Bytes, View};
use crate::sys::descriptor::Descriptor;
use crate::sys::fd_passing;
use crate::sys::file_lock::FileDescription;
use crate::{Arena, Queue};

/// The sending side. Drop it once the descriptor has been passed on.
pub struct Ticket {
    arena: Arena,
    socket: OwnedFd,
    id: MemberId,
}

impl Ticket {
    /// Leases a slot.
    pub fn new(arena: &Arena) -> Result<Self> {
        arena.member.id()?;
        let (description, region) = (arena.member.reopen_file()?, &arena.member.region);
        let (fd_store, listener) = (&region.fd_store, region.listener.get());
        let failed = Error::os("make a ticket to an arena");
        let (socket, sender) = fd_passing::pair().map_err(&failed)?;
        let id = arena.member.lease_for_child(&description, Role::Proxy)?;
        let mut contents =
            vec![description.0.as_fd(), fd_store.reader.get()?, fd_store.writer.get()?];
        contents.extend(listener.map(Descriptor::get).transpose()?);
        fd_passing::send(sender, &[listener.is_some().into()], &contents).map_err(failed)?;
        Ok(Self { arena: arena.clone(), socket, id })
    }

    /// The descriptor for [`RedeemedTicket::new`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The number for [`RedeemedTicket::new`].
    pub fn number(&self) -> u32 {
        self.id.0
    }

    /// Holds a queue of the ticket's arena, and returns the number for [`RedeemedTicket::queue`].
    pub fn carry_queue(&self, queue: &Queue) -> Result<u32> {
        self.arena.check_owns(&queue.arena())?;
        self.carry(queue.hold())
    }

    /// Holds a loan, or a tensor of the ticket's arena, and returns the bytes for
    /// [`RedeemedTicket::tensor`]. A ticket has no fence: the caller first waits for it to be written.
    pub fn carry_tensor(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let member = &self.arena.member;
        let (hold, offset) = (member.offer(tensor, Wait::FOREVER)?)
            .or_else(|| Hold::of(member, tensor))
            .ok_or_else(|| Error::Invalid(format!("{tensor:?} is not in the ticket's arena")))?;
        let mut bytes = Bytes::new();
        View::within(self.carry(&hold)?, offset, tensor).write(&mut bytes);
        Ok(bytes.into_vec())
    }

    fn carry(&self, hold: &Hold) -> Result<u32> {
        let block = hold.member.region.block(hold.block)?;
        self.id.slot().into_iter().for_each(|slot| block.grant(slot));
        Ok(hold.block)
    }
}

/// The receiving side. Dropping it ends the ticket, and its holds, for everyone.
pub struct RedeemedTicket {
    arena: Arena,
    description: FileDescription,
    slot: usize,
}

impl RedeemedTicket {
    /// Joins the ticket's arena.
    pub fn new(socket: OwnedFd, number: u32) -> Result<Self> {
        Self::join(socket, number, Member::listen_on)
    }

    /// For a process that answers to the arena's name by itself.
    pub(crate) fn without_acceptor(socket: OwnedFd, number: u32) -> Result<Self> {
        Self::join(socket, number, |member, listener| {
            let _ = member.region.listener.set(Descriptor::new(listener)?);
            Ok(())
        })
    }

    fn join(
        socket: OwnedFd,
        number: u32,
        listen_on: impl FnOnce(&Arc<Member>, OwnedFd) -> Result<()>,
    ) -> Result<Self> {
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
        let slot = id.slot().filter(|_| MemberTable(&region).lives(id)).ok_or_else(used_up)?;
        let member = members.join(region, id)?;
        listener.map(|listener| listen_on(&member, listener)).transpose()?;
        Ok(Self { arena: Arena { member }, description: FileDescription(ticket), slot })
    }

    /// The arena.
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// A queue that the ticket carries.
    pub fn queue(&self, number: u32) -> Result<Queue> {
        Queue::from_hold(self.take(number, &[Kind::Queue])?)
    }

    /// A tensor that the ticket carries.
    pub fn tensor(&self, mut bytes: &[u8]) -> Result<Tensor> {
        let view = View::read(&mut bytes)?;
        let hold = self.take(view.block.unwrap_or(0), &[Kind::Data, Kind::Loan])?;
        view.over(hold.into_storage()?)
    }

    fn take(&self, id: u32, kinds: &[Kind]) -> Result<Hold> {
        let member = &self.arena.member;
        let (block, slot) = (member.region.block(id)?, member.id()?.slot());
        if !block.is_held_by(self.slot) || !kinds.contains(&block.kind()) {
            return Err(used_up());
        }
        Ok(Hold::new(member, block, || slot.into_iter().for_each(|it| block.grant(it))))
    }
}

impl Drop for RedeemedTicket {
    fn drop(&mut self) {
        // Closing would not do: a process that was forked meanwhile has the description too.
        self.description.unlock(self.slot);
    }
}

fn used_up() -> Error {
    Error::Arena("this ticket to an arena was used already, or is for something else".into())
}
