//! How much memory an arena has in use, and who holds it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use tensorferry_core::{Device, Error, Result, Wait};

use super::Arena;
use crate::channel::HalfPipe;
use crate::heap::{ArenaGuard, Label, Space};
use crate::layout::{Block, Identity, Kind, Role};
use crate::member::settle_devices;

/// What an arena holds, over all its members, on one device or on all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Tensor payload that is held, queued or stored.
    pub live_bytes: u64,
    /// Memory taken from the system: all that is in use, and what is kept warm for reuse.
    pub reserved_bytes: u64,
    /// Tensor bytes copied so far. A copy that is staged on the host counts twice, there.
    pub copied_bytes: u64,
    /// Living processes.
    pub members: usize,
}

/// One moment of an arena. Bytes are tensor payload, on the host and all devices.
#[derive(Default)]
pub struct Usage {
    /// Each member but the caller: its pid, the bytes that it holds, and those of them that no
    /// other member, queue or key keeps.
    pub members: Vec<(u32, u64, u64)>,
    /// Each queue, topic and direction of a pipe: its key if it has one, its depth, its bound, and its unread bytes.
    pub queues: Vec<(Option<String>, u64, u64, u64)>,
    /// Each key of the store, with its newest version and that version's bytes.
    pub store: Vec<(String, u64, u64)>,
}

impl Arena {
    /// Reaps dead members, then counts.
    pub fn stats(&self) -> Result<Stats> {
        self.count(None, Wait::FOREVER)
    }

    /// Like [`Self::stats`], for one device, or for the host alone.
    pub fn device_stats(&self, device: Device) -> Result<Stats> {
        self.count(Some(device), Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn count(&self, device: Option<Device>, wait: Wait) -> Result<Stats> {
        let region = &self.member.region;
        self.member.ensure_janitor();
        let within = |milliseconds| wait.with_timeout(Some(Duration::from_millis(milliseconds)));
        match settle_devices(within(250)).and_then(|()| self.member.clean_up(within(1000))) {
            // A member was stopped with the lock: just when one wants to look.
            Ok(()) | Err(Error::Timeout(_)) => {}
            Err(error) => return Err(error),
        }
        let (all, table) = (&region.header().pools, region.members());
        let pools = match device {
            None => &all[..],
            Some(device) if device.is_host() => &all[..1],
            Some(device) => {
                region.pool_of(&Identity::of(device)?).map_or(&[][..], |it| &all[it..=it])
            }
        };
        let pools = || pools.iter().take_while(|pool| pool.limit.get() != 0);
        let slots = if device.is_none_or(Device::is_host) { table.slots() } else { &[] };
        let copies =
            pools().map(|it| &it.copied_bytes).chain(slots.iter().map(|it| &it.copied_bytes));
        Ok(Stats {
            live_bytes: pools().map(|pool| pool.live_bytes.get()).sum(),
            reserved_bytes: pools().map(|pool| pool.reserved.get()).sum(),
            copied_bytes: copies.map(|count| count.get()).sum(),
            members: table.count(Role::Member),
        })
    }

    /// The bytes in use. It takes no lock, so blocks that were just released may still count.
    #[doc(hidden)]
    pub fn host_bytes_used(&self) -> u64 {
        self.member.region.host_pool().used.get()
    }

    /// Frees what was released, and returns the bytes that each process holds.
    #[doc(hidden)]
    pub fn host_bytes_by_pid(&self, wait: Wait) -> Result<HashMap<u32, u64>> {
        let region = &self.member.region;
        self.member.lock(wait)?.reap()?;
        let mut held = HashMap::new();
        for block in region.blocks().filter(|it| it.kind().is_live() && !it.is_on_device()) {
            for slot in block.holders() {
                *held.entry(region.members().pid(slot)).or_default() += block.len();
            }
        }
        Ok(held)
    }

    #[doc(hidden)]
    pub fn usage(&self, wait: Wait) -> Result<Usage> {
        let (guard, mut usage) = (self.member.lock(wait)?, Usage::default());
        let mut queue_keys = BTreeMap::new();
        for entry in guard.region.listed() {
            let entry = entry?;
            let Label { key, version, .. } = Label::of(entry)?;
            match key.space {
                Space::Store | Space::Tensors => {
                    usage.store.push((key.text.into(), version, bytes_of([entry])?))
                }
                Space::Queues | Space::Topics | Space::Pipes => {
                    for queue in entry.references()? {
                        queue_keys.insert(queue?.id, key.text.to_owned());
                    }
                }
            }
        }
        for block in guard.region.blocks().filter(|block| block.kind() == Kind::Queue) {
            let queue = block.queue_state()?;
            if queue.role.topic.get() != 0 {
                continue;
            }
            let entries = guard.region.chain(&queue.head).map(|step| Ok(step?.1));
            let bytes = bytes_of(entries.collect::<Result<Vec<_>>>()?)?;
            let key = queue_keys.remove(&block.id);
            let bound = Some(queue.maxsize.get()).filter(|&it| it != HalfPipe::MAXSIZE as u64);
            usage.queues.push((key, queue.len.get(), bound.unwrap_or(0), bytes));
        }
        usage.members = members(&guard);
        Ok(usage)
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
    let slots = guard.region.members().slots().iter().enumerate();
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
