//! Getting room in the arena: all that a message needs, or nothing.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use smallvec::SmallVec;
use tensorferry_core::{Device, Result, Wait, host};

use super::{Hold, Member, Shortage, settle_devices};
use crate::heap::{Allocated, ArenaGuard, Heap, PoolId, QueueGuard, Request};
use crate::layout::{Block, QUARANTINE, Segment};

/// From this size on, work on a block's bytes is worth letting other threads run for.
pub const LARGE: usize = 64 << 10;

/// How long to wait for memory that another member is in the middle of giving back.
const TRIM_TIMEOUT: Duration = Duration::from_secs(1);

/// How long to wait for a device to finish with blocks that this process has dropped.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(5);

/// Blocks that one call has in flight. They are not in the table of holds, so a child that another
/// thread forks meanwhile does not inherit them.
pub struct Reservation<'a> {
    member: &'a Arc<Member>,
    pub blocks: SmallVec<[Block<'a>; 2]>,
    /// Those of them that have cold pages.
    fresh: Vec<Block<'a>>,
}

impl<'a> Reservation<'a> {
    pub fn new(member: &'a Arc<Member>) -> Self {
        Self { member, blocks: SmallVec::new(), fresh: Vec::new() }
    }

    /// Fills an empty `Reservation` with one block for each request. Or leaves it empty, and
    /// returns the requests from the first that found no room.
    fn allocate<'r>(
        &mut self,
        guard: &ArenaGuard<'a>,
        requests: &'r [Request],
    ) -> Result<&'r [Request]> {
        for (index, &request) in requests.iter().enumerate() {
            let Some(Allocated { block, fresh }) = guard.allocate(request)? else {
                self.fresh.clear();
                while let Some(block) = self.blocks.pop() {
                    block.unhold(guard.slot);
                    guard.free(block)?;
                }
                return Ok(&requests[index..]);
            };
            self.blocks.push(block);
            if fresh {
                self.fresh.push(block);
            }
        }
        Ok(&[])
    }

    /// Moves the first `count` blocks to the table of holds.
    pub fn take_holds(&mut self, count: usize) -> Vec<Hold> {
        self.blocks.drain(..count).map(|block| Hold::new(self.member, block, || ())).collect()
    }

    /// The hold on the only block.
    pub fn into_hold(mut self) -> Hold {
        self.take_holds(1).remove(0)
    }

    /// Lets go of blocks that a queue now names. It must happen before the lock is released:
    /// afterwards, another thread may receive them under the same holder bit.
    pub fn hand_over(mut self, guard: &QueueGuard) {
        self.blocks.iter().for_each(|block| block.unhold(guard.slot));
        self.blocks.clear();
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.blocks.iter().for_each(|block| self.member.release(block.id));
    }
}

/// The bytes that the requests for one pool take.
fn footprint(heap: &Heap, pool_id: PoolId, requests: &[Request]) -> u64 {
    let there = requests.iter().filter(|request| request.pool_id == pool_id);
    there.fold(0, |sum, request| sum.saturating_add(heap.footprint(request.payload)))
}

/// What is left to try before an arena counts as full.
struct Retries<'w> {
    trims_left: u32,
    has_settled: bool,
    trimming: Wait<'w>,
    quarantine: Wait<'w>,
}

impl Member {
    /// One block for each request, or an error that says who has the memory.
    pub fn reserve(self: &Arc<Self>, requests: &[Request], wait: Wait) -> Result<Reservation<'_>> {
        self.check_share(requests, false, wait)?;
        self.try_reserve(requests, wait)?
            .map_err(|shortage| shortage.into_error(&self.region, false))
    }

    /// One block for each request, unless they do not fit even with the dead reaped and all free
    /// memory given back.
    pub fn try_reserve(
        self: &Arc<Self>,
        requests: &[Request],
        wait: Wait,
    ) -> Result<Result<Reservation<'_>, Shortage>> {
        let mut reservation = Reservation::new(self);
        let is_served = reservation.allocate(&self.lock(wait)?, requests)?.is_empty();
        if !is_served && let Some(shortage) = self.make_room(requests, &mut reservation, wait)? {
            return Ok(Err(shortage));
        }
        // The heap grows in steps of at least this size.
        let fresh: u64 = reservation.fresh.iter().map(|block| block.len().max(LARGE as u64)).sum();
        if fresh > 0 && self.region.budget.take(fresh).is_err() {
            drop(reservation);
            // Left warm, these blocks would pass for backed, and the next call would be killed.
            self.trim_all(wait)?;
            return self.region.budget.take(fresh).and_then(|()| self.try_reserve(requests, wait));
        }
        for block in &reservation.fresh {
            self.ensure_janitor();
            let (address, len) = block.bytes()?;
            if len >= LARGE {
                // SAFETY: the block lies in the mapped region.
                wait.run(|| unsafe { host::commit(address, len) })?;
            }
        }
        Ok(Ok(reservation))
    }

    #[cold]
    fn make_room<'a>(
        self: &'a Arc<Self>,
        requests: &[Request],
        reservation: &mut Reservation<'a>,
        wait: Wait,
    ) -> Result<Option<Shortage>> {
        let mut retries = Retries {
            trims_left: 3,
            has_settled: false,
            trimming: wait.with_timeout(Some(TRIM_TIMEOUT)),
            quarantine: wait.capped(QUARANTINE * 2),
        };
        loop {
            let guard = self.lock(wait)?;
            guard.reap()?;
            let unserved = reservation.allocate(&guard, requests)?;
            let Some(&Request { pool_id, .. }) = unserved.first() else { return Ok(None) };
            let heap = Heap::new(&self.region, pool_id.index)?;
            let shortage = Shortage { pool_id, asked: footprint(&heap, pool_id, requests) };
            let could_fit = shortage.asked <= heap.pool.free_bytes();
            let should_retry = match pool_id.device {
                None if could_fit => self.make_room_on_host(guard, &mut retries, wait)?,
                device => {
                    drop(guard);
                    let remedy =
                        |device| self.make_room_on_device(device, unserved, &mut retries, wait);
                    device.filter(|_| could_fit).map_or(Ok(false), remedy)?
                }
            };
            if should_retry {
                continue;
            }
            if shortage.exceeds_limit(&self.region) || retries.has_settled {
                return Ok(Some(shortage));
            }
            retries.has_settled = true;
            settle_devices(wait.capped(DEVICE_TIMEOUT))?;
        }
    }

    /// The bytes are there, but in warm pieces of the wrong sizes.
    fn make_room_on_host<'a>(
        self: &'a Arc<Self>,
        guard: ArenaGuard<'a>,
        retries: &mut Retries,
        wait: Wait,
    ) -> Result<bool> {
        let heap = Heap::host(&self.region);
        let claimed = if retries.trims_left > 0 { heap.begin_trim_warm()? } else { Vec::new() };
        if !claimed.is_empty() {
            retries.trims_left -= 1;
            return self.trim(guard, claimed, wait).map(|()| true);
        }
        drop(guard);
        sleep_if(heap.pool.trimming.get() > 0, retries.trimming)
    }

    fn make_room_on_device(
        self: &Arc<Self>,
        device: Device,
        unserved: &[Request],
        retries: &mut Retries,
        wait: Wait,
    ) -> Result<bool> {
        let pool_id = unserved[0].pool_id;
        let heap = Heap::new(&self.region, pool_id.index)?;
        let (least, wanted) =
            (heap.footprint(unserved[0].payload), footprint(&heap, pool_id, unserved));
        if self.grow((pool_id.index, device), least, wanted, wait)? {
            return Ok(true);
        }
        let is_ours = |segment: &Segment| segment.pool.get() as usize == pool_id.index;
        if retries.trims_left > 0 && self.lock(wait)?.remove_segments(is_ours)? {
            retries.trims_left -= 1;
            self.unmap(false);
            return Ok(true);
        }
        sleep_if(heap.pool.quarantined.get() > 0, retries.quarantine)
    }
}

/// Sleeps a little if that may help and there is time. Returns whether it did.
fn sleep_if(may_help: bool, wait: Wait) -> Result<bool> {
    if !may_help || wait.next_sleep().is_none() {
        return Ok(false);
    }
    wait.sleep(|| thread::sleep(Duration::from_millis(5))).map(|()| true)
}
