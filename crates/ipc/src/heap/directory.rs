//! The entries that an arena keeps under keys, whether or not any member holds them.
//!
//! The directory is a hash table whose buckets chain entries as a queue does, so they name their
//! blocks and are recovered in the same way. Such an entry ends in a label: the key, its length,
//! a version and a time. Once listed it never changes; one store puts another in its place.

use tensorferry_core::{Error, Result};

use super::ArenaGuard;
use super::queue::count_as_queued;
use crate::layout::{BUCKETS, Block, Kind};
use crate::sys::{Word32, corrupt, now};

const MAX_KEY_LEN: usize = 1024;

/// What follows the key in a label: its length, its space, the version, and when it was listed.
const TAIL: usize = 2 + 1 + 8 + 8;

/// Each kind of thing has keys of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Store,
    Queues,
    Topics,
    /// Queues that each have the end of a pipe which nobody has claimed.
    Pipes,
    Tensors,
}

impl Space {
    const ALL: [Self; 5] = [Self::Store, Self::Queues, Self::Topics, Self::Pipes, Self::Tensors];

    /// Whether its entries have data of their own, which a later program may come for.
    pub fn has_data(self) -> bool {
        matches!(self, Self::Store | Self::Tensors)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Key<'a> {
    pub space: Space,
    pub text: &'a str,
}

impl<'a> Key<'a> {
    pub fn new(space: Space, text: &'a str) -> Result<Self> {
        if !(1..=MAX_KEY_LEN).contains(&text.len()) {
            let len = text.len();
            return Err(Error::Invalid(format!("a key has 1 to {MAX_KEY_LEN} bytes, not {len}")));
        }
        Ok(Self { space, text })
    }

    /// FNV-1a: members must agree on it, whichever compiler built them.
    pub fn hash(&self) -> u64 {
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
    }

    pub fn label_len(&self) -> usize {
        self.text.len() + TAIL
    }
}

pub struct Label<'a> {
    pub key: Key<'a>,
    pub version: u64,
    /// Milliseconds of the monotonic clock.
    listed_at: u64,
}

impl<'a> Label<'a> {
    /// The caller has the arena's lock.
    pub fn of(entry: Block<'a>) -> Result<Self> {
        // SAFETY: a listed entry is not written, and is not freed while we have the lock.
        let bytes = unsafe { entry.expect(Kind::Entry)?.contents()? };
        let read = || {
            let (rest, &[low, high, space, ref numbers @ ..]) = bytes.split_last_chunk::<TAIL>()?;
            let [version, listed_at] =
                [numbers.first_chunk()?, numbers.last_chunk()?].map(|it| u64::from_le_bytes(*it));
            let text = &rest[rest.len().checked_sub(u16::from_le_bytes([low, high]).into())?..];
            let space = *Space::ALL.get(usize::from(space))?;
            let key = Key { space, text: str::from_utf8(text).ok()? };
            Some(Self { key, version, listed_at })
        };
        read().ok_or_else(|| corrupt("the label of a stored entry"))
    }

    fn write(&self, entry: Block) -> Result<()> {
        let Key { space, text } = self.key;
        let (text_len, version) = ((text.len() as u16).to_le_bytes(), self.version.to_le_bytes());
        let label =
            [text.as_bytes(), &text_len, &[space as u8], &version, &self.listed_at.to_le_bytes()]
                .concat();
        // SAFETY: the block is ours alone until it is listed.
        let bytes = unsafe { entry.contents_mut()? };
        let start =
            bytes.len().checked_sub(label.len()).ok_or_else(|| corrupt("an entry that shrank"))?;
        bytes[start..].copy_from_slice(&label);
        Ok(())
    }
}

/// A listed entry and its version.
pub type Listed<'a> = (Block<'a>, u64);

impl<'a> ArenaGuard<'a> {
    /// The key's entry and the word that names it; or else the key's bucket.
    fn locate(&self, key: Key) -> Result<(&'a Word32, Option<Listed<'a>>)> {
        let bucket = &self.region.header().directory.buckets[key.hash() as usize % BUCKETS];
        for step in self.region.chain(bucket) {
            let (link, entry) = step?;
            let label = Label::of(entry)?;
            if label.key == key {
                return Ok((link, Some((entry, label.version))));
            }
        }
        Ok((bucket, None))
    }

    pub fn look_up(&self, key: Key) -> Result<Option<Listed<'a>>> {
        Ok(self.locate(key)?.1)
    }

    /// Makes a written entry, with room for its label, the key's next version.
    pub fn list(&self, key: Key, entry: Block<'a>) -> Result<u64> {
        let (link, old) = self.locate(key)?;
        let last_deleted = &self.region.header().directory.last_deleted;
        let version = old.map_or(last_deleted.get(), |(_, version)| version).wrapping_add(1);
        Label { key, version, listed_at: now().as_millis() as u64 }.write(entry)?;
        if let Some((old, _)) = old {
            // The next version will want the old one's memory after as long again.
            let bytes =
                old.references()?.map(|block| block.map(|it| it.len())).sum::<Result<_>>()?;
            self.note_reuse(bytes, Label::of(old)?.listed_at);
        }
        count_as_queued(entry, 0)?;
        entry.next_entry.set(old.map_or(link.get(), |(old, _)| old.next_entry.get()));
        // This one store publishes the version.
        link.set(entry.id);
        old.map_or(Ok(()), |(old, _)| self.discard(old)).map(|()| version)
    }

    /// Whether there was such a key.
    pub fn unlist(&self, key: Key) -> Result<bool> {
        let (link, Some((entry, version))) = self.locate(key)? else { return Ok(false) };
        // First, so that the key can never come back with a version that a reader has seen.
        let last_deleted = &self.region.header().directory.last_deleted;
        last_deleted.set(last_deleted.get().max(version));
        link.set(entry.next_entry.get());
        self.discard(entry).map(|()| true)
    }

    /// Frees what only an entry that is no longer listed kept.
    fn discard(&self, entry: Block<'a>) -> Result<()> {
        let mut unnamed = Vec::new();
        for block in entry.with_references()? {
            let block = block?;
            block.queued.sub(1);
            unnamed.push(block.id);
        }
        self.free_unused(unnamed)?;
        self.region.announce_room();
        Ok(())
    }
}
