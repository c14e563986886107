//! Finding blocks, chains of entries, release hints, segments and pools in a region.

use tensorferry_core::Result;

use super::{Block, HOLDER_WORDS, Identity, Region, Segment};
use crate::sys::{Word32, Word64, bits, corrupt};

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
        let records = (0..=self.read_mostly().blocks.get()).zip(self.records()).skip(1);
        records.map(|(id, record)| Block { id, record, region: self })
    }

    pub fn holder_words(&self) -> usize {
        (self.read_mostly().holder_words.observe() as usize).clamp(1, HOLDER_WORDS)
    }

    fn hint_summary_in_use(&self) -> impl Iterator<Item = (usize, &Word64)> {
        let in_use = self.read_mostly().blocks.get() as usize / 64 / 64 + 1;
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
        if self.read_mostly().room_wanted.take() != 0 {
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

    /// The entries of one chain, each with the word that names it.
    pub fn chain<'a>(
        &'a self,
        head: &'a Word32,
    ) -> impl Iterator<Item = Result<(&'a Word32, Block<'a>)>> {
        let (mut link, mut steps_left) = (Some(head), self.read_mostly().blocks.get());
        std::iter::from_fn(move || {
            let from = link.take()?;
            Some(self.follow(from).transpose()?.and_then(|entry| {
                let left = steps_left.checked_sub(1);
                steps_left = left.ok_or_else(|| corrupt("entries that run in a circle"))?;
                link = Some(&self.records()[entry.id as usize].next_entry);
                Ok((from, entry))
            }))
        })
    }

    /// Every listed entry.
    pub fn listed(&self) -> impl Iterator<Item = Result<Block<'_>>> {
        let buckets = self.header().directory.buckets.iter();
        buckets.flat_map(|bucket| self.chain(bucket)).map(|step| Ok(step?.1))
    }

    /// The device segments that exist, with their numbers.
    pub fn segments(&self) -> impl Iterator<Item = (usize, &Segment)> {
        let all = self.header().segments.iter().enumerate();
        all.skip(1).filter(|(_, segment)| segment.len.get() != 0)
    }

    /// The number of a device's pool, if it has one. It needs no lock.
    pub fn pool_of(&self, identity: &Identity) -> Option<usize> {
        let mut devices = self.pools().skip(1);
        devices.position(|pool| Identity::load(&pool.identity) == *identity).map(|at| at + 1)
    }
}
