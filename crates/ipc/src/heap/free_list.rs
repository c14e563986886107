//! Free extents, listed by size class, so that finding one takes constant time.

use tensorferry_core::Result;

use crate::layout::{ALIGNMENT, Block, CLASSES, FreeLists, Region};

/// How many extents of the wanted size's own class are tried before a larger one is split. A
/// stream of equal tensors then reuses the very blocks that it freed.
const EXACT_TRIES: usize = 8;

/// Sixteen classes for each power of two.
fn class_of(len: u64) -> usize {
    let units = len / ALIGNMENT;
    let shift = units.max(16).ilog2() - 4;
    (shift as usize * 16 + (units >> shift) as usize).min(CLASSES - 1)
}

/// One pool's warm extents, or its cold ones.
pub struct FreeList<'a> {
    pub region: &'a Region,
    pub lists: &'a FreeLists,
}

impl<'a> FreeList<'a> {
    pub fn clear(&self) {
        self.lists.occupied.iter().filter(|word| word.get() != 0).for_each(|word| word.set(0));
        self.lists.heads.iter().filter(|word| word.get() != 0).for_each(|word| word.set(0));
    }

    pub fn insert(&self, extent: Block) -> Result<()> {
        let class = class_of(extent.len());
        let head = &self.lists.heads[class];
        extent.previous_free.set(0);
        extent.next_free.set(head.get());
        match self.region.follow(head)? {
            Some(next) => next.previous_free.set(extent.id),
            None => self.mark(class, true),
        }
        head.set(extent.id);
        Ok(())
    }

    /// The extent must have the length that it was inserted with.
    pub fn remove(&self, extent: Block) -> Result<()> {
        if let Some(next) = self.region.follow(&extent.next_free)? {
            next.previous_free.set(extent.previous_free.get());
        }
        let next = extent.next_free.get();
        match self.region.follow(&extent.previous_free)? {
            Some(previous) => previous.next_free.set(next),
            None => {
                let class = class_of(extent.len());
                self.lists.heads[class].set(next);
                self.mark(class, next != 0);
            }
        }
        Ok(())
    }

    fn mark(&self, class: usize, occupied: bool) {
        let (word, bit) = (&self.lists.occupied[class / 64], class % 64);
        word.set(word.get() & !(1 << bit) | u64::from(occupied) << bit);
    }

    /// A small extent of at least `len` bytes.
    pub fn find(&self, len: u64) -> Result<Option<Block<'a>>> {
        let class = class_of(len);
        let mut candidate = self.region.follow(&self.lists.heads[class])?;
        for _ in 0..EXACT_TRIES {
            match candidate {
                Some(extent) if extent.len() >= len => return Ok(candidate),
                Some(extent) => candidate = self.region.follow(&extent.next_free)?,
                None => break,
            }
        }
        self.first_occupied(class + 1)
            .map_or(Ok(None), |class| self.region.follow(&self.lists.heads[class]))
    }

    fn first_occupied(&self, from: usize) -> Option<usize> {
        (from / 64..self.lists.occupied.len()).find_map(|index| {
            let below = from.saturating_sub(index * 64);
            let word = self.lists.occupied[index].get() >> below << below;
            (word != 0).then(|| index * 64 + word.trailing_zeros() as usize)
        })
    }

    /// Every extent of at least `len` bytes, roughly smallest first.
    pub fn at_least(&self, len: u64) -> Result<Vec<Block<'a>>> {
        let mut extents = Vec::new();
        for head in &self.lists.heads[class_of(len)..] {
            let mut next = self.region.follow(head)?;
            while let Some(extent) = next {
                extents.extend((extent.len() >= len).then_some(extent));
                next = self.region.follow(&extent.next_free)?;
            }
        }
        Ok(extents)
    }
}
