//! Passing an arena, and blocks of it, to a process that does not inherit our memory.
//!
//! A ticket is a slot leased in advance. It holds the blocks while they travel, and its locked
//! descriptor travels with them: whoever dies on the way, the slot is reaped like any other. That
//! descriptor, the shelf's and the door's wait in a socket, so that there is only one to pass on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result, Tensor, Wait};

use crate::layout::block::Kind;
use crate::layout::fd_store::Shelf;
use crate::layout::member_table::{Name, Role, Roster};
use crate::layout::region::Region;
use crate::member::hold::Hold;
use crate::member::state::{Member, Members};
use crate::message::builder::{Bytes, View};
use crate::sys::descriptor::Descriptor;
use crate::sys::fd_passing;
use crate::sys::file_lock::Description;
use crate::{Arena, Queue};

/// The sending side. Drop it once the descriptor has been passed on.
pub struct Ticket {
    arena: Arena,
    envelope: OwnedFd,
    name: Name,
}

impl Ticket {
    /// Leases a slot.
    pub fn new(arena: &Arena) -> Result<Self> {
        arena.member.name()?;
        let (description, region) = (arena.member.describe()?, &arena.member.region);
        let (shelf, door) = (&region.shelf, region.door.get());
        let failed = Error::os("make a ticket to an arena");
        let (envelope, flap) = fd_passing::pair().map_err(&failed)?;
        let name = arena.member.lease_for_child(&description, Role::Proxy)?;
        let mut contents = vec![description.0.as_fd(), shelf.reader.get()?, shelf.writer.get()?];
        contents.extend(door.map(Descriptor::get).transpose()?);
        fd_passing::send(flap, &[door.is_some().into()], &contents).map_err(failed)?;
        Ok(Self { arena: arena.clone(), envelope, name })
    }

    /// The descriptor for [`RedeemedTicket::new`].
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.envelope.as_fd()
    }

    /// The number for [`RedeemedTicket::new`].
    pub fn number(&self) -> u32 {
        self.name.0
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
        self.name.slot().into_iter().for_each(|slot| block.grant(slot));
        Ok(hold.block)
    }
}

/// The receiving side. Dropping it ends the ticket, and its holds, for everyone.
pub struct RedeemedTicket {
    arena: Arena,
    description: Description,
    slot: usize,
}

impl RedeemedTicket {
    /// Joins the ticket's arena.
    pub fn new(envelope: OwnedFd, number: u32) -> Result<Self> {
        Self::join(envelope, number, Member::keep_door)
    }

    /// For a process that answers to the arena's name by itself.
    pub(crate) fn without_doorman(envelope: OwnedFd, number: u32) -> Result<Self> {
        Self::join(envelope, number, |member, door| {
            let _ = member.region.door.set(Descriptor::new(door)?);
            Ok(())
        })
    }

    fn join(
        envelope: OwnedFd,
        number: u32,
        keep_door: impl FnOnce(&Arc<Member>, OwnedFd) -> Result<()>,
    ) -> Result<Self> {
        // A child forked meanwhile would keep the arena's name, and not answer to it.
        let mut members = Members::lock();
        let parcel = fd_passing::receive(envelope, RecvFlags::empty()).ok();
        let mut parcel = parcel.filter(|it| !it.numbers.is_empty()).ok_or_else(used_up)?;
        let door = parcel.descriptors.pop_if(|_| parcel.numbers[0] != 0);
        let [ticket, reader, writer] = (parcel.descriptors.try_into())
            .map_err(|_| Error::os("take a ticket to an arena")(Errno::MFILE))?;
        let shelf = Shelf::from_ends(reader, writer)?;
        let region = Region::open(Description::reopen(ticket.as_fd())?.0, shelf)?;
        let name = Name(number);
        let slot = name.slot().filter(|_| Roster(&region).lives(name)).ok_or_else(used_up)?;
        let member = members.join(region, name)?;
        door.map(|door| keep_door(&member, door)).transpose()?;
        Ok(Self { arena: Arena { member }, description: Description(ticket), slot })
    }

    /// The arena.
    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// A queue that the ticket carries.
    pub fn queue(&self, number: u32) -> Result<Queue> {
        Queue::from_hold(self.claim(number, &[Kind::Queue])?)
    }

    /// A tensor that the ticket carries.
    pub fn tensor(&self, mut bytes: &[u8]) -> Result<Tensor> {
        let view = View::read(&mut bytes)?;
        let hold = self.claim(view.block.unwrap_or(0), &[Kind::Data, Kind::Loan])?;
        view.over(hold.into_storage()?)
    }

    fn claim(&self, id: u32, kinds: &[Kind]) -> Result<Hold> {
        let member = &self.arena.member;
        let (block, slot) = (member.region.block(id)?, member.name()?.slot());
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
