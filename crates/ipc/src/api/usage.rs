//! Who holds an arena's memory, for people to read.

use std::collections::{BTreeMap, BTreeSet};

use tensorferry_core::{Result, Wait};

use crate::Arena;
use crate::heap::directory::{Label, Space};
use crate::heap::guard::ArenaGuard;
use crate::layout::block::{Block, Kind};
use crate::layout::member_table::{MemberTable, Role};

/// One moment of an arena. Bytes are tensor payload, on the host and all devices.
#[derive(Default)]
pub struct Usage {
    /// Each member but the caller: its pid, the bytes that it holds, and those of them that no
    /// other member, queue or key keeps.
    pub members: Vec<(u32, u64, u64)>,
    /// Each queue: its key if it has one, its depth, its bound, and its unread bytes.
    pub queues: Vec<(Option<String>, u64, u64, u64)>,
    /// Each key of the store, with its newest version and that version's bytes.
    pub store: Vec<(String, u64, u64)>,
}

impl Arena {
    #[doc(hidden)]
    pub fn usage(&self, wait: Wait) -> Result<Usage> {
        let (guard, mut survey) = (self.member.lock(wait)?, Usage::default());
        let mut queue_keys = BTreeMap::new();
        for entry in guard.region.listed() {
            let entry = entry?;
            let Label { key, version } = Label::of(entry)?;
            match key.space {
                Space::Store => survey.store.push((key.text.into(), version, bytes_of([entry])?)),
                Space::Queues => {
                    for queue in entry.references()? {
                        queue_keys.insert(queue?.id, key.text.to_owned());
                    }
                }
            }
        }
        for block in guard.region.blocks().filter(|block| block.kind() == Kind::Queue) {
            let queue = block.queue_state()?;
            let entries = guard.region.chain(&queue.head).map(|step| Ok(step?.1));
            let bytes = bytes_of(entries.collect::<Result<Vec<_>>>()?)?;
            let key = queue_keys.remove(&block.id);
            survey.queues.push((key, queue.len.get(), queue.maxsize.get(), bytes));
        }
        survey.members = members(&guard);
        Ok(survey)
    }
}

/// The payload that some entries name, with each block counted once.
fn bytes_of<'a>(entries: impl IntoIterator<Item = Block<'a>>) -> Result<u64> {
    let (mut seen, mut bytes) = (BTreeSet::new(), 0);
    for entry in entries {
        for block in entry.references()? {
            let block = block?;
            if block.kind() == Kind::Data && seen.insert(block.id) {
                bytes += block.payload.get();
            }
        }
    }
    Ok(bytes)
}

fn members(guard: &ArenaGuard) -> Vec<(u32, u64, u64)> {
    let slots = MemberTable(guard.region).slots().iter().enumerate();
    let mut members: BTreeMap<_, _> = slots
        .filter(|(index, slot)| slot.role.get() == Role::Member as u32 && *index != guard.slot)
        .map(|(index, slot)| (index, (slot.pid.get(), 0, 0)))
        .collect();
    for block in guard.region.blocks().filter(|block| block.kind() == Kind::Data) {
        let is_alone = block.queued.get() == 0 && block.holders().count() == 1;
        for slot in block.holders() {
            if let Some((_, held, alone)) = members.get_mut(&slot) {
                *held += block.payload.get();
                *alone += if is_alone { block.payload.get() } else { 0 };
            }
        }
    }
    members.into_values().collect()
}
