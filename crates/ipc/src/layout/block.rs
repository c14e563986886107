//! One record of the block table, and who holds it.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tensorferry_core::{Address, Result};

use crate::heap::guard::now;
use crate::layout::region::{Region, corrupt};
use crate::layout::schema::{HOLDER_WORDS, QueueState, Record, SEGMENT_SHIFT, Segment};
use crate::sys::word::{Word32, Word64, bits};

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
    /// The terms on which device memory from outside the arena is lent.
    Loan,
    /// Free device memory that a dead member's kernels may still be using.
    Quarantined,
    /// Stands for an open file that a message carries.
    File,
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
    record: &'a Record,
    region: &'a Region,
}

impl Deref for Block<'_> {
    type Target = Record;

    fn deref(&self) -> &Record {
        self.record
    }
}

impl Region {
    pub fn block(&self, id: u32) -> Result<Block<'_>> {
        match self.records().get(id as usize) {
            Some(record) if id != 0 => Ok(Block { id, record, region: self }),
            _ => Err(corrupt(format_args!("block number {id}"))),
        }
    }

    /// The block that `link` names, if any.
    pub fn follow(&self, link: &Word32) -> Result<Option<Block<'_>>> {
        match link.get() {
            0 => Ok(None),
            id => self.block(id).map(Some),
        }
    }

    /// Every record that was ever used.
    pub fn blocks(&self) -> impl Iterator<Item = Block<'_>> {
        let records = (0..=self.header().read_mostly.blocks.get()).zip(self.records()).skip(1);
        records.map(|(id, record)| Block { id, record, region: self })
    }

    pub fn holder_words(&self) -> usize {
        (self.header().read_mostly.holder_words.observe() as usize).clamp(1, HOLDER_WORDS)
    }

    fn hint_summary_in_use(&self) -> impl Iterator<Item = (usize, &Word64)> {
        let in_use = self.header().read_mostly.blocks.get() as usize / 64 / 64 + 1;
        self.hint_summary().iter().take(in_use).enumerate()
    }

    /// The numbers of the blocks that have a release hint. The hints stay.
    pub fn hinted(&self) -> impl Iterator<Item = u32> {
        let positions =
            |(index, word): (usize, &Word64)| bits(word.get()).map(move |bit| index * 64 + bit);
        let words = self.hint_summary_in_use().flat_map(positions);
        words.flat_map(move |word| positions((word, &self.hints()[word]))).map(|id| id as u32)
    }

    /// Wakes the senders that wait for room, if any do.
    #[inline]
    pub fn announce_room(&self) {
        if self.header().read_mostly.room_wanted.take() != 0 {
            self.header().room.notify_all();
        }
    }

    /// Takes the release hints: calls `visit` with each block that lost a holder since last time.
    pub fn drain_hints(&self, mut visit: impl FnMut(Block<'_>) -> Result<()>) -> Result<()> {
        for (index, summary) in self.hint_summary_in_use() {
            for word in bits(summary.take()).map(|bit| index * 64 + bit) {
                for id in bits(self.hints()[word].take()).map(|bit| word * 64 + bit) {
                    visit(self.block(id as u32)?)?;
                }
            }
        }
        Ok(())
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

    /// Whether that was less than [`QUARANTINE`] ago.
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
        let grants = &self.region.header().read_mostly.grants;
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
        self.region.header().read_mostly.grants.atomically(|grants| grants.fetch_add(1, SeqCst));
    }

    /// Removes a holder. The caller has the arena's lock, and sees to the block's fate.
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
