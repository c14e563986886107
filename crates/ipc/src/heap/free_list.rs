//! Free extents, listed by size class, so that finding one takes constant time.

use tensorferry_core::Result;

use crate::layout::block::Block;
use crate::layout::region::{ALIGNMENT, Region};
use crate::layout::schema::{CLASSES, FreeLists};

/// How many extents of the wanted size's own class are tried before a larger one is split. A
/// stream of equal tensors then reuses the very blocks that it freed.
const EXACT_TRIES: usize = 8;

/// Sixteen classes for each power of two.
fn class_of(len: u64) -> usize {
    let units = len / ALIGNMENT;
    let shift = units.max(16).ilog2() - 4;
    (shift as usize * 16 + (units >> shift) as usize).min(CLASSES - 1)
}

impl FreeLists {
    pub fn clear(&self) {
        self.occupied.iter().filter(|word| word.get() != 0).for_each(|word| word.set(0));
        self.heads.iter().filter(|word| word.get() != 0).for_each(|word| word.set(0));
    }

    pub fn insert(&self, region: &Region, extent: Block) -> Result<()> {
        let class = class_of(extent.len());
        let head = &self.heads[class];
        extent.previous_free.set(0);
        extent.next_free.set(head.get());
        match region.follow(head)? {
            Some(next) => next.previous_free.set(extent.id),
            None => self.mark(class, true),
        }
        head.set(extent.id);
        Ok(())
    }

    /// The extent must have the length that it was inserted with.
    pub fn remove(&self, region: &Region, extent: Block) -> Result<()> {
        if let Some(next) = region.follow(&extent.next_free)? {
            next.previous_free.set(extent.previous_free.get());
        }
        let next = extent.next_free.get();
        match region.follow(&extent.previous_free)? {
            Some(previous) => previous.next_free.set(next),
            None => {
                let class = class_of(extent.len());
                self.heads[class].set(next);
                self.mark(class, next != 0);
            }
        }
        Ok(())
    }

    fn mark(&self, class: usize, occupied: bool) {
        let (word, bit) = (&self.occupied[class / 64], class % 64);
        word.set(word.get() & !(1 << bit) | u64::from(occupied) << bit);
    }

    /// A small extent of at least `len` bytes.
    pub fn find<'a>(&self, region: &'a Region, len: u64) -> Result<Option<Block<'a>>> {
        let class = class_of(len);
        let mut candidate = region.follow(&self.heads[class])?;
        for _ in 0..EXACT_TRIES {
            match candidate {
                Some(extent) if extent.len() >= len => return Ok(candidate),
                Some(extent) => candidate = region.follow(&extent.next_free)?,
                None => break,
            }
        }
        self.first_occupied(class + 1).map_or(Ok(None), |class| region.follow(&self.heads[class]))
    }

    fn first_occupied(&self, from: usize) -> Option<usize> {
        (from / 64..self.occupied.len()).find_map(|index| {
            let below = from.saturating_sub(index * 64);
            let word = self.occupied[index].get() >> below << below;
            (word != 0).then(|| index * 64 + word.trailing_zeros() as usize)
        })
    }

    /// Every extent of at least `len` bytes, roughly smallest first.
    pub fn at_least<'a>(&self, region: &'a Region, len: u64) -> Result<Vec<Block<'a>>> {
        let mut extents = Vec::new();
        for head in &self.heads[class_of(len)..] {
            let mut next = region.follow(head)?;
            while let Some(extent) = next {
                extents.extend((extent.len() >= len).then_some(extent));
                next = region.follow(&extent.next_free)?;
            }
        }
        Ok(extents)
    }
}
