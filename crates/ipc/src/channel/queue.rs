//! A queue of messages in an arena. The queue is a block, and so is each entry.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fmt, ptr};

use smallvec::SmallVec;
use tensorferry_core::{Address, Error, Result, Wait, release_parked};

use crate::channel::deadlock::{Stall, note_reader};
use crate::channel::fence::{self, FenceState, drain_fences_at_exit};
use crate::heap::guard::ArenaGuard;
use crate::layout::block::Kind;
use crate::layout::schema::QueueState;
use crate::member::hold::Hold;
use crate::member::reserve::{Request, Reservation};
use crate::member::state::Member;
use crate::message::entry::{self, EntryWriter};
use crate::message::placement::{Placement, Purpose};
use crate::storage::sharing::Spill;
use crate::sys::signal::{Signal, Spinner};
use crate::sys::word::Word32;
use crate::{Arena, Copying, MessageBuilder, Reader, Value};

/// After its queue has emptied, a sender waits this much longer for room: the receiver is
/// probably about to drop what it took last.
const ROOM_TIMEOUT: Duration = Duration::from_millis(500);

/// First in, first out, for any number of writers and readers in any number of processes.
///
/// A `put` that returned is delivered once, whether or not its sender lives. A clone is another
/// handle to the same queue; unread messages are freed with the last handle of all processes.
#[derive(Clone)]
pub struct Queue(Arc<Handle>);

struct Handle {
    arena: Arena,
    hold: Hold,
    state: Address,
    reading: Spinner,
    writing: Spinner,
    /// Bytes that may be sent before the queue's backlog is measured again.
    allowance: AtomicU64,
}

impl Queue {
    /// A queue for at most `maxsize` messages, or for any number if that is zero.
    pub fn new(arena: &Arena, maxsize: usize) -> Result<Self> {
        Self::create(arena, maxsize, Wait::FOREVER)
    }

    /// Sends a message, waiting while the queue is full.
    ///
    /// Device tensors are sent as the current streams will leave them; the call does not wait for
    /// that. Until then, readers find the queue empty. A normal exit waits for it.
    pub fn put(&self, message: impl Into<Value>) -> Result<()> {
        self.put_with(message, Copying::IfNeeded, None)
    }

    /// Sends a message. If `timeout` passes first, nothing is sent.
    pub fn put_with(
        &self,
        message: impl Into<Value>,
        copying: Copying,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let mut builder = self.builder();
        message.into().write(&mut builder)?;
        if self.send(&builder, copying, Wait::FOREVER.with_timeout(timeout))? {
            drain_fences_at_exit();
        }
        Ok(())
    }

    /// Takes the oldest message, waiting for one.
    pub fn get(&self) -> Result<Value> {
        self.receive(Wait::FOREVER, Value::read)?
    }

    /// Takes the oldest message, or fails with [`Error::Timeout`].
    pub fn get_timeout(&self, timeout: Duration) -> Result<Value> {
        self.receive(Wait::at_most(timeout), Value::read)?
    }

    /// The number of unread messages, at some moment during the call.
    pub fn len(&self) -> usize {
        // The count lags the entries if a member was killed between the two stores.
        let state = self.state();
        if state.head.get() == 0 { 0 } else { (state.len.get() as usize).max(1) }
    }

    /// Whether there is no unread message.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bound, or zero for none.
    pub fn maxsize(&self) -> usize {
        self.state().maxsize.get() as usize
    }

    /// Whether the queue is at its bound.
    pub fn is_full(&self) -> bool {
        (1..=self.len()).contains(&self.maxsize())
    }

    /// The arena that the queue is in.
    pub fn arena(&self) -> Arena {
        self.0.arena.clone()
    }

    #[doc(hidden)]
    pub fn create(arena: &Arena, maxsize: usize, wait: Wait) -> Result<Self> {
        let reservation =
            arena.member.reserve(&[Request::host(Kind::Queue, size_of::<QueueState>())], wait)?;
        let queue = Self::from_hold(reservation.into_hold())?;
        queue.state().maxsize.set(maxsize as u64);
        Ok(queue)
    }

    pub(crate) fn from_hold(hold: Hold) -> Result<Self> {
        let state = ptr::from_ref(hold.member.region.block(hold.block)?.queue_state()?) as Address;
        let arena = Arena { member: hold.member.clone() };
        let (reading, writing, allowance) = Default::default();
        Ok(Self(Arc::new(Handle { arena, hold, state, reading, writing, allowance })))
    }

    pub(crate) fn hold(&self) -> &Hold {
        &self.0.hold
    }

    pub(crate) fn allowance(&self) -> &AtomicU64 {
        &self.0.allowance
    }

    pub(crate) fn member(&self) -> &Arc<Member> {
        &self.0.hold.member
    }

    pub(crate) fn state(&self) -> &QueueState {
        // SAFETY: `from_hold` checked that the block is a queue within the mapping, and we hold it.
        unsafe { &*(self.0.state as *const QueueState) }
    }

    /// An empty message for this queue.
    #[doc(hidden)]
    pub fn builder(&self) -> MessageBuilder<'_> {
        MessageBuilder::new(&self.0.arena)
    }

    /// Returns whether a device has yet to write the message.
    #[doc(hidden)]
    pub fn send(&self, builder: &MessageBuilder, copying: Copying, wait: Wait) -> Result<bool> {
        self.0.arena.check_owns(builder.arena)?;
        let (member, state) = (self.member(), self.state());
        member.ensure_keeper(wait)?;
        let placement = Placement::plan(builder, Purpose::Send, copying, wait)?;
        release_parked(false, wait);
        let writer = EntryWriter::new(builder, &placement);
        let mut requests = SmallVec::<[Request; 2]>::new();
        placement.requests().for_each(|request| requests.push(request));
        requests.push(Request::host(Kind::Entry, writer.len()));

        // Writers that wait for a place must not fill the arena with their copies meanwhile.
        if self.maxsize() != 0 && self.is_full() {
            self.lock_when_not_full(wait)?;
        }
        let mut reservation =
            self.reserve(&requests, &placement.shared, builder.room_timeout, wait)?;
        let (copies, entry) = reservation.blocks.split_at(requests.len() - 1);
        let entry = entry[0];
        writer.write(entry, copies.iter().map(|block| block.id))?;
        let (mut holds, mut busy) = (Vec::new(), Vec::new());
        if placement.devices.is_empty() {
            placement.fill(member, copies, wait)?;
        } else {
            holds.extend(reservation.take_holds(requests.len() - 1));
            busy = wait.run(|| placement.fill_from_devices(member, &holds, &builder.streams))?;
        }
        if !busy.is_empty() {
            entry.stamp.set(member.id()?.0);
        }

        let guard = self.lock_when_not_full(wait)?;
        guard.link(state, entry)?;
        reservation.hand_over(&guard);
        drop(guard);
        if busy.is_empty() {
            state.readable.notify_one();
            return Ok(false);
        }
        // Only now: a callback may write the entry only while it is queued.
        wait.run(|| fence::signal_after(&busy, self, entry.id)).map(|()| true)
    }

    fn lock_when_not_full(&self, wait: Wait) -> Result<ArenaGuard<'_>> {
        let writable = &self.state().writable;
        loop {
            let seen = writable.epoch();
            let guard = self.member().lock(wait)?;
            if !self.is_full() {
                return Ok(guard);
            }
            drop(guard);
            self.pause(&self.0.writing, writable, seen, wait, "the queue is full")?;
        }
    }

    /// Waits for room as long as reading this queue could make some.
    fn reserve(
        &self,
        requests: &[Request],
        shared: &[Hold],
        room_timeout: Duration,
        wait: Wait,
    ) -> Result<Reservation<'_>> {
        let member = self.member();
        let (region, header) = (&member.region, member.region.header());
        let (mut room_wait, mut had_backlog, mut stall) = (None, false, Stall::default());
        // Once the room signal is armed, the epoch from before the last attempt.
        let mut armed = None;
        loop {
            // Look first, or a receiver could empty the queue between the failure and the look.
            let backlog = !self.is_empty();
            let mut excess =
                if backlog { self.check_backlog(requests, shared, wait)? } else { None };
            let is_deadlock =
                backlog && armed.is_some() && wait.is_endless() && stall.is_deadlock(self)?;
            if is_deadlock {
                // Nobody else could use the room that was kept for them.
                self.allowance().store(region.limit(), SeqCst);
                excess = None;
            }
            let shortage = match excess {
                Some(shortage) => shortage,
                None => match member.try_reserve(requests, wait)? {
                    Ok(reservation) => return Ok(reservation),
                    Err(shortage) => shortage,
                },
            };
            if shortage.exceeds_limit(region) || is_deadlock {
                return Err(shortage.into_error(region, false));
            }
            if backlog {
                room_wait = Some(Wait::at_most(ROOM_TIMEOUT));
            } else if room_wait.is_none() {
                // What a receiver has dropped on a device comes back a little later.
                room_wait = Some(Wait::at_most(
                    shortage
                        .pool_id
                        .device
                        .map_or(room_timeout, |_| room_timeout.max(ROOM_TIMEOUT)),
                ));
            }
            had_backlog |= backlog;
            if let Some(seen) = armed {
                let Some(timeout) = room_wait.and_then(|room_wait| room_wait.next_sleep()) else {
                    return Err(shortage.into_error(region, false));
                };
                let left =
                    wait.next_sleep().ok_or_else(|| shortage.into_error(region, had_backlog))?;
                wait.sleep(|| header.room.sleep(seen, timeout.min(left)))?;
            }
            armed = Some(header.room.epoch());
            header.read_mostly.room_wanted.atomically(|it| it.store(1, SeqCst));
        }
    }

    /// Takes the oldest message and lets `read` rebuild it. If that fails, the message is gone.
    #[doc(hidden)]
    pub fn receive<T>(&self, wait: Wait, read: impl FnOnce(&mut Reader) -> T) -> Result<T> {
        self.receive_or_return(Spill::Private, wait, read, |_| false)
    }

    /// The same, but the message is the oldest again if `was_interrupted` holds for the outcome.
    #[doc(hidden)]
    pub fn receive_or_return<T>(
        &self,
        spill: Spill,
        wait: Wait,
        read: impl FnOnce(&mut Reader) -> T,
        was_interrupted: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        let readable = &self.state().readable;
        self.member().id()?;
        note_reader();
        release_parked(self.state().head.get() == 0, wait);
        let (taken, holds) = loop {
            let seen = readable.epoch();
            match self.take(wait)? {
                Some(taken) => break taken,
                None => self.pause(&self.0.reading, readable, seen, wait, self.timeout_reason())?,
            }
            // Another thread may have begun a capture by now, so this takes a sender in need.
            if self.member().region.header().read_mostly.room_wanted.get() != 0 {
                release_parked(true, wait);
            }
        };
        self.member().ensure_janitor();
        self.member().note_read();
        let entry = taken.blocks[0];
        let spill = self.member().should_spill(&holds, wait).then_some(spill);
        // The reader holds every block for as long as it lives, but for those that are copied out.
        let mut copied_out = Vec::new();
        let storage = |hold: Hold| hold.into_received(spill, &mut copied_out, wait);
        let mut reader = entry::open(&self.0.arena, &entry, holds, storage, wait)?;
        let had_files = !reader.files.is_empty();
        let outcome = read(&mut reader);
        if was_interrupted(&outcome) {
            let guard = self.member().lock(wait.with_timeout(None))?;
            guard.link_first(self.state(), entry)?;
            taken.hand_over(&guard);
            drop(guard);
            readable.notify_one();
        } else if had_files {
            // The other end of a connection is not to stay open behind its receiver's back.
            drop(reader);
            let _ = self.member().lock(wait).and_then(|guard| guard.reap());
        }
        Ok(outcome)
    }

    /// Waits until `get` would not, and leaves the message there.
    #[doc(hidden)]
    pub fn await_message(&self, wait: Wait) -> Result<()> {
        let (region, state) = (&self.member().region, self.state());
        loop {
            let seen = state.readable.epoch();
            // Without the lock this may be another entry by now, which only costs a second look.
            let oldest = region.follow(&state.head)?.map(|entry| fence::fence_state(region, entry));
            if !matches!(oldest, None | Some(FenceState::Pending)) {
                return Ok(());
            }
            self.pause(&self.0.reading, &state.readable, seen, wait, self.timeout_reason())?;
        }
    }

    fn timeout_reason(&self) -> &'static str {
        if self.is_empty() {
            "the queue is empty"
        } else {
            "a device is still writing the oldest message"
        }
    }

    fn take(&self, wait: Wait) -> Result<Option<(Reservation<'_>, SmallVec<[Hold; 1]>)>> {
        let (member, state) = (self.member(), self.state());
        while state.head.get() != 0 {
            let guard = member.lock(wait)?;
            let Some(entry) = member.region.follow(&state.head)? else { break };
            let fence_state = fence::fence_state(&member.region, entry);
            if let FenceState::Pending = fence_state {
                break;
            }
            // Hold first: once unlinked, the blocks are nobody else's.
            let mut holds = SmallVec::new();
            for block in entry.references()? {
                let block = block?;
                holds.push(Hold::new(member, block, || block.hold(guard.slot)));
            }
            entry.hold(guard.slot);
            let mut reservation = Reservation::new(member);
            reservation.blocks.push(entry);
            guard.unlink(state, entry)?;
            drop(guard);
            if self.maxsize() != 0 {
                state.writable.notify_one();
            }
            match fence_state {
                FenceState::Failed(Some(error)) => return Err(error),
                FenceState::Failed(None) => {}
                _ => return Ok(Some((reservation, holds))),
            }
        }
        Ok(None)
    }

    fn pause(
        &self,
        spinner: &Spinner,
        signal: &Signal<Word32>,
        seen: u32,
        wait: Wait,
        timeout_reason: &'static str,
    ) -> Result<()> {
        // Whoever made the arena large may be killed, and leave nobody else to notice.
        self.member().ensure_janitor();
        let timeout = wait.next_sleep().ok_or(Error::Timeout(timeout_reason.into()))?;
        wait.sleep(|| spinner.wait(signal, seen, timeout))
    }
}

impl PartialEq for Queue {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.state(), other.state())
    }
}

impl Eq for Queue {}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue(maxsize={}, len={})", self.maxsize(), self.len())
    }
}
