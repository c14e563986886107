//! Saying why an arena has no room.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use tensorferry_core::{Error, Result, size};

use crate::heap::PoolId;
use crate::layout::Region;

/// The pool that could not serve a message, and the bytes that the message needs of it.
pub struct Shortage {
    pub pool_id: PoolId,
    pub asked: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Queues,
    Store,
    Pid(u32),
}

/// The blocks that keys name. Without the lock, a chain may break off.
pub fn stored_blocks(region: &Region) -> BTreeSet<u32> {
    let entries = region.listed().map_while(Result::ok);
    let named = entries.flat_map(|it| it.references().into_iter().flatten().flatten().chain([it]));
    named.map(|block| block.id).collect()
}

impl Shortage {
    /// Whether even an empty pool would be too small.
    pub fn exceeds_limit(&self, region: &Region) -> bool {
        self.asked > region.header().pools[self.pool_id.index].limit.get()
    }

    /// It reads without the lock: the figures are for people.
    pub fn into_error(self, region: &Region, backlog: bool) -> Error {
        let (header, asked) = (region.header(), self.asked);
        let pool = &header.pools[self.pool_id.index];
        let (limit, used) = (pool.limit.get(), pool.used.get());
        let free = limit.saturating_sub(used);
        let (mut by_holder, stored) = (BTreeMap::<Holder, u64>::new(), stored_blocks(region));
        let live = region.blocks().filter(|block| block.kind().is_live());
        for block in live.filter(|block| block.pool().is_ok_and(|it| it == self.pool_id.index)) {
            let pids = block.holders().map(|slot| Holder::Pid(region.members().pid(slot)));
            let container = if stored.contains(&block.id) { Holder::Store } else { Holder::Queues };
            for holder in pids.chain((block.queued.get() > 0).then_some(container)) {
                *by_holder.entry(holder).or_default() += block.len();
            }
        }
        let [is_backed_up, is_mostly_stored] = [Holder::Queues, Holder::Store]
            .map(|holder| by_holder.get(&holder).is_some_and(|&bytes| bytes > used / 2));
        let mut largest: Vec<_> = by_holder.into_iter().collect();
        largest.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let holders: Vec<_> = (largest.iter().take(3))
            .map(|&(holder, bytes)| match holder {
                Holder::Pid(pid) => format!("pid {pid} holds {}", size(bytes)),
                Holder::Queues => format!("unread messages hold {}", size(bytes)),
                Holder::Store => format!("the store holds {}", size(bytes)),
            })
            .collect();
        let on = self.pool_id.device.map(|device| format!(" on {device}")).unwrap_or_default();
        let mut message = format!(
            "arena is full{on}: {} asked, {} free of {}",
            size(asked),
            size(free),
            size(limit)
        );
        if header.read_mostly.blocks.get() as usize + 1 >= region.records().len() {
            let _ = write!(message, ", with up to {} blocks", header.read_mostly.blocks.get());
        } else if asked <= free && self.pool_id.device.is_some() {
            message += ", but not in one piece that the arena has or the device can give";
        } else if asked <= free {
            message += ", but scattered between blocks in use";
        }
        if !holders.is_empty() {
            let _ = write!(message, " ({})", holders.join(", "));
        }
        message += match (is_backed_up, self.pool_id.device) {
            (true, _) => "; give the queues a maxsize=, or raise the limit",
            _ if is_mostly_stored => {
                "; delete keys, or raise the limit: a new version needs room beside the old"
            }
            (false, Some(_)) => "; raise it with set_device_limit() or drop tensors",
            (false, None) => "; raise limit= or drop tensors",
        };
        Error::ArenaFull { message, backlog }
    }
}
