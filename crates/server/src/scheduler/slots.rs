//! The slots of one instance: who is in each, and which of them have work or have gone quiet.
//!
//! No step walks the slots, so a request costs the same however many sequences are open.

use std::collections::BTreeSet;
use std::time::Instant;

use tensorferry_protocol::sequence::SequenceId;

/// What the sequence in a slot is doing.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Its next request came at this time, and has this number.
    Ready(Instant, u64),
    Running,
    /// Since this time.
    Idle(Instant),
}

#[derive(Default)]
pub struct Slots {
    all: Vec<Option<(SequenceId, Phase)>>,
    free: BTreeSet<usize>,
    ready: BTreeSet<(Instant, u64, usize)>,
    running: BTreeSet<usize>,
    idle: BTreeSet<(Instant, usize)>,
}

impl Slots {
    pub fn is_empty(&self) -> bool {
        self.free.len() == self.all.len()
    }

    pub fn lowest_free(&self) -> usize {
        self.free.first().copied().unwrap_or(self.all.len())
    }

    pub fn id(&self, slot: usize) -> Option<&SequenceId> {
        self.all[slot].as_ref().map(|it| &it.0)
    }

    /// Fills a slot, changes its phase, or with `None` frees it. It may be one past the last.
    pub fn set(&mut self, slot: usize, new: Option<(SequenceId, Phase)>) {
        if slot == self.all.len() {
            self.all.push(None);
        }
        match self.all[slot].as_ref().map(|it| it.1) {
            None => self.free.remove(&slot),
            Some(Phase::Ready(since, number)) => self.ready.remove(&(since, number, slot)),
            Some(Phase::Running) => self.running.remove(&slot),
            Some(Phase::Idle(since)) => self.idle.remove(&(since, slot)),
        };
        match new.as_ref().map(|it| it.1) {
            None => self.free.insert(slot),
            Some(Phase::Ready(since, number)) => self.ready.insert((since, number, slot)),
            Some(Phase::Running) => self.running.insert(slot),
            Some(Phase::Idle(since)) => self.idle.insert((since, slot)),
        };
        self.all[slot] = new;
    }

    /// The slots that have a request to run, the oldest request first.
    pub fn ready(&self) -> impl Iterator<Item = usize> + Clone {
        self.ready.iter().map(|it| it.2)
    }

    pub fn running(&self) -> impl Iterator<Item = &SequenceId> {
        self.running.iter().filter_map(|&slot| self.id(slot))
    }

    /// The slot that has been idle longest, and since when.
    pub fn longest_idle(&self) -> Option<(Instant, usize)> {
        self.idle.first().copied()
    }

    pub fn into_ids(self) -> impl DoubleEndedIterator<Item = SequenceId> {
        self.all.into_iter().flatten().map(|it| it.0)
    }
}
