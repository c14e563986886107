//! One record of the block table, and who holds it.

use std::ops::Deref;
use std::slice;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tensorferry_core::{Address, Result};

use super::{QueueState, Record, Region, SEGMENT_SHIFT, Segment};
use crate::sys::{Word32, Word64, bits, corrupt, now};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The record describes nothing.
    Spare,
    /// Free, and backed by memory.
    Warm,
    /// Free, and not backed by memory.
    Cold,
    /// Tensor elements.
    Data,
    /// One message.
    Entry,
    Queue,
    /// Its holder is giving the memory back to the system.
    Trimming,
    /// Describes device memory from outside the arena that a member has lent.
    Loan,
    /// Free device memory that a dead member's kernels may still be using.
    Quarantined,
    /// Stands for an open file that a message carries.
    File,
}

/// What holding a block of tensor data means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    /// The program asked for it: every holder sees every write.
    Explicit,
    /// Shared for torch's tensors and ours, as torch has it. A NumPy array over it is copied.
    Implicit,
    /// It has one holder, which writes it in place.
    Owned,
    /// It never changes. Each holder sees it copy-on-write.
    Frozen,
}

/// How long a dead member's kernels are given to end.
pub const QUARANTINE: Duration = Duration::from_secs(2);

impl Kind {
    /// Whether the block lives only while it is held or queued.
    pub fn is_live(self) -> bool {
        !matches!(self, Self::Spare | Self::Warm | Self::Cold | Self::Quarantined)
    }
}

#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub id: u32,
    pub(super) record: &'a Record,
    pub(super) region: &'a Region,
}

impl Deref for Block<'_> {
    type Target = Record;

    fn deref(&self) -> &Record {
        self.record
    }
}

impl<'a> Block<'a> {
    pub fn kind(&self) -> Kind {
        use Kind::*;
        let kinds = [Spare, Warm, Cold, Data, Entry, Queue, Trimming, Loan, Quarantined, File];
        kinds.get(self.record.kind.get() as usize).copied().unwrap_or(Spare)
    }

    pub fn set_kind(&self, kind: Kind) {
        self.record.kind.set(kind as u32);
    }

    pub fn sharing(&self) -> Sharing {
        use Sharing::*;
        let all = [Explicit, Implicit, Owned, Frozen];
        let found = all.get(self.next_entry.get() as usize).filter(|_| self.kind() == Kind::Data);
        found.copied().unwrap_or(Explicit)
    }

    pub fn set_sharing(&self, sharing: Sharing) {
        self.next_entry.set(sharing as u32);
    }

    pub fn len(&self) -> u64 {
        self.end.get().saturating_sub(self.start.get())
    }

    /// The number of its segment: zero in the host's heap.
    pub fn segment(&self) -> usize {
        (self.start.get() >> SEGMENT_SHIFT) as usize
    }

    /// The device segment that it lies in, all of it.
    pub fn device_segment(&self) -> Result<&'a Segment> {
        let end = (self.start.get() % (1 << SEGMENT_SHIFT)).saturating_add(self.len());
        let is_sound = self.kind() != Kind::Data || self.payload.get() <= self.len();
        (self.region.header().segments.get(self.segment()))
            .filter(|segment| is_sound && end <= segment.len.get())
            .ok_or_else(|| corrupt(format_args!("block {} is in no segment", self.id)))
    }

    /// The number of its pool.
    pub fn pool(&self) -> Result<usize> {
        if self.segment() == 0 { Ok(0) } else { Ok(self.device_segment()?.pool.get() as usize) }
    }

    /// Whether it is device memory, or a loan of some.
    pub fn is_on_device(&self) -> bool {
        self.segment() != 0 || self.kind() == Kind::Loan
    }

    /// Notes that a holder of device memory has died.
    pub fn taint(&self) {
        self.stamp.set(now().as_millis() as u32 | 1);
    }

    /// Whether a holder died less than [`QUARANTINE`] ago.
    pub fn is_tainted(&self) -> bool {
        let age = |since| (now().as_millis() as u32).wrapping_sub(since) as i32;
        self.stamp.get() != 0
            && u128::from(age(self.stamp.get()).unsigned_abs()) < QUARANTINE.as_millis()
    }

    /// The address and length of the payload, in the host's heap.
    pub fn bytes(&self) -> Result<(Address, usize)> {
        let len = self.payload.get();
        Ok((self.region.heap_address(self.start.get(), len)?, len as usize))
    }

    /// The payload, in the host's heap.
    ///
    /// # Safety
    /// Nobody writes or frees the block while the slice is in use.
    pub unsafe fn contents(&self) -> Result<&'a [u8]> {
        let (address, len) = self.bytes()?;
        // SAFETY: the range lies in the region, and the caller rules out writers.
        Ok(unsafe { slice::from_raw_parts(address as *const u8, len) })
    }

    /// The payload, in the host's heap, for writing.
    ///
    /// # Safety
    /// The caller holds the block, and nobody else can reach it yet.
    pub unsafe fn contents_mut(&self) -> Result<&'a mut [u8]> {
        let (address, len) = self.bytes()?;
        // SAFETY: the range lies in the region, and the caller is its only user.
        Ok(unsafe { slice::from_raw_parts_mut(address as *mut u8, len) })
    }

    pub fn expect(self, kind: Kind) -> Result<Self> {
        match self.kind() {
            found if found == kind => Ok(self),
            found => Err(corrupt(format_args!("block {} is {found:?}, not {kind:?}", self.id))),
        }
    }

    pub fn queue_state(&self) -> Result<&'a QueueState> {
        Ok(&self.region.heap_slice(self.expect(Kind::Queue)?.start.get(), 1)?[0])
    }

    /// The blocks that an entry names. It starts with their count and their numbers.
    pub fn references(&self) -> Result<impl Iterator<Item = Result<Block<'a>>> + use<'a>> {
        let (region, start) = (self.region, self.expect(Kind::Entry)?.start.get());
        let count = region.heap_slice::<Word32>(start, 1)?[0].get() as usize;
        if (count as u64 + 1) * 4 > self.payload.get() {
            return Err(corrupt(format_args!("an entry that names {count} blocks")));
        }
        let ids = &region.heap_slice::<Word32>(start, count + 1)?[1..];
        Ok(ids.iter().map(|id| region.block(id.get())))
    }

    /// The blocks that an entry names, and then the entry itself.
    pub fn with_references(self) -> Result<impl Iterator<Item = Result<Block<'a>>>> {
        Ok(self.references()?.chain([Ok(self)]))
    }

    fn holder_word(&self, word: usize) -> &'a Word64 {
        match word {
            0 => &self.record.holders,
            _ => &self.region.holder_column(word)[self.id as usize],
        }
    }

    pub fn is_held_by(&self, slot: usize) -> bool {
        self.holder_word(slot / 64).has_bit(slot % 64)
    }

    pub fn holders(&self) -> impl Iterator<Item = usize> {
        (0..self.region.holder_words())
            .flat_map(|word| bits(self.holder_word(word).get()).map(move |bit| word * 64 + bit))
    }

    pub fn is_held(&self) -> bool {
        self.has_holder_besides(None)
    }

    pub fn has_holder_besides(&self, slot: Option<usize>) -> bool {
        let others = |word| match slot {
            Some(slot) if slot / 64 == word => {
                self.holder_word(word).observe() & !(1 << (slot % 64))
            }
            _ => self.holder_word(word).observe(),
        };
        // A grant and then the granter's release could both slip between two of these reads.
        let grants = &self.region.read_mostly().grants;
        loop {
            let before = grants.observe();
            if (0..self.region.holder_words()).any(|word| others(word) != 0) {
                return true;
            }
            if grants.observe() == before {
                return false;
            }
        }
    }

    /// Adds a holder. The caller has the arena's lock.
    pub fn hold(&self, slot: usize) {
        self.holder_word(slot / 64).set_bit(slot % 64);
    }

    /// Adds a holder without the lock, to a block that stays held by another until this returns.
    pub fn grant(&self, slot: usize) {
        self.hold(slot);
        self.region.read_mostly().grants.atomically(|grants| grants.fetch_add(1, SeqCst));
    }

    /// Removes a holder. The caller has the arena's lock, and frees the block if it is unused.
    pub fn unhold(&self, slot: usize) {
        self.holder_word(slot / 64).clear_bit(slot % 64);
    }

    /// Removes a holder without the lock, and leaves a hint for whoever next has it. If the caller
    /// is killed before the hint, the sweep that follows its reaping finds the block.
    pub fn release(&self, slot: usize) {
        self.unhold(slot);
        let id = self.id as usize;
        self.region.hints()[id / 64].ensure_bit(id % 64);
        self.region.hint_summary()[id / 64 / 64].ensure_bit(id / 64 % 64);
        self.region.announce_room();
    }
}
