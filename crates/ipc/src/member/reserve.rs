//! Getting room in the arena: all that a message needs, or nothing.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use smallvec::SmallVec;
use tensorferry_core::{Device, Result, Wait, host};

use crate::heap::extents::Heap;
use crate::heap::guard::{Allocated, Ledger};
use crate::layout::block::{Block, Kind, QUARANTINE};
use crate::layout::schema::Segment;
use crate::member::hold::Hold;
use crate::member::janitor::settle_devices;
use crate::member::shortage::Shortage;
use crate::member::state::Member;

/// From this size on, work on a block's bytes is worth letting other threads run for.
pub const LARGE: usize = 64 << 10;

/// How long to wait for memory that another member is in the middle of giving back.
const TRIM_PATIENCE: Duration = Duration::from_secs(1);

/// How long to wait for a device to finish with blocks that this process has dropped.
const DEVICE_PATIENCE: Duration = Duration::from_secs(5);

/// A pool, and for any but the host's, its device.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub pool: usize,
    pub device: Option<Device>,
}

impl Place {
    pub const HOST: Self = Self { pool: 0, device: None };
}

#[derive(Clone, Copy)]
pub struct Request {
    pub kind: Kind,
    pub payload: u64,
    pub place: Place,
}

impl Request {
    pub fn host(kind: Kind, payload: usize) -> Self {
        Self { kind, payload: payload as u64, place: Place::HOST }
    }
}

/// Blocks that one call has in flight. They are not in the table of holds, so a child that another
/// thread forks meanwhile does not inherit them.
pub struct Pending<'a> {
    member: &'a Arc<Member>,
    pub blocks: SmallVec<[Block<'a>; 2]>,
    /// Those of them that have cold pages.
    fresh: Vec<Block<'a>>,
}

impl<'a> Pending<'a> {
    pub fn new(member: &'a Arc<Member>) -> Self {
        Self { member, blocks: SmallVec::new(), fresh: Vec::new() }
    }

    /// Fills an empty `Pending` with one block for each request. Or leaves it empty, and returns
    /// the requests from the first that found no room.
    fn allocate<'r>(
        &mut self,
        ledger: &Ledger<'a>,
        requests: &'r [Request],
    ) -> Result<&'r [Request]> {
        for (index, &request) in requests.iter().enumerate() {
            let Some(Allocated { block, fresh }) = ledger.allocate(request)? else {
                self.fresh.clear();
                while let Some(block) = self.blocks.pop() {
                    block.unhold(ledger.slot);
                    ledger.free(block)?;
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
    pub fn hand_over(mut self, ledger: &Ledger) {
        self.blocks.iter().for_each(|block| block.unhold(ledger.slot));
        self.blocks.clear();
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.blocks.iter().for_each(|block| self.member.release(block.id));
    }
}

/// The bytes that the requests for one place take.
fn footprint(heap: &Heap, place: Place, requests: &[Request]) -> u64 {
    let there = requests.iter().filter(|request| request.place == place);
    there.fold(0, |sum, request| sum.saturating_add(heap.footprint(request.payload)))
}

/// What is left to try before an arena counts as full.
struct Remedies<'w> {
    trims_left: u32,
    has_settled: bool,
    trimming: Wait<'w>,
    quarantine: Wait<'w>,
}

impl Member {
    /// One block for each request, or an error that says who has the memory.
    pub fn reserve(self: &Arc<Self>, requests: &[Request], wait: Wait) -> Result<Pending<'_>> {
        self.try_reserve(requests, wait)?
            .map_err(|shortage| shortage.into_error(&self.region, false))
    }

    /// One block for each request, unless they do not fit even with the dead reaped and all free
    /// memory given back.
    pub fn try_reserve(
        self: &Arc<Self>,
        requests: &[Request],
        wait: Wait,
    ) -> Result<Result<Pending<'_>, Shortage>> {
        let mut pending = Pending::new(self);
        let is_served = pending.allocate(&self.ledger(wait)?, requests)?.is_empty();
        if !is_served && let Some(shortage) = self.make_room(requests, &mut pending, wait)? {
            return Ok(Err(shortage));
        }
        for block in &pending.fresh {
            self.keep_tidy();
            let (address, len) = block.bytes()?;
            if len >= LARGE {
                // SAFETY: the block lies in the mapped region.
                wait.run(|| unsafe { host::commit(address, len) })?;
            }
        }
        Ok(Ok(pending))
    }

    #[cold]
    fn make_room<'a>(
        self: &'a Arc<Self>,
        requests: &[Request],
        pending: &mut Pending<'a>,
        wait: Wait,
    ) -> Result<Option<Shortage>> {
        let mut remedies = Remedies {
            trims_left: 3,
            has_settled: false,
            trimming: wait.with_timeout(Some(TRIM_PATIENCE)),
            quarantine: wait.capped(QUARANTINE * 2),
        };
        loop {
            let ledger = self.ledger(wait)?;
            ledger.reap()?;
            let unserved = pending.allocate(&ledger, requests)?;
            let Some(&Request { place, .. }) = unserved.first() else { return Ok(None) };
            let heap = Heap::new(&self.region, place.pool)?;
            let shortage = Shortage { place, asked: footprint(&heap, place, requests) };
            let could_fit =
                shortage.asked <= heap.pool.limit.get().saturating_sub(heap.pool.used.get());
            let is_remedied = match place.device {
                None if could_fit => self.remedy_host(ledger, &mut remedies, wait)?,
                device => {
                    drop(ledger);
                    let remedy = |device| self.remedy_device(device, unserved, &mut remedies, wait);
                    device.filter(|_| could_fit).map_or(Ok(false), remedy)?
                }
            };
            if is_remedied {
                continue;
            }
            if shortage.is_hopeless(&self.region) || remedies.has_settled {
                return Ok(Some(shortage));
            }
            remedies.has_settled = true;
            settle_devices(wait.capped(DEVICE_PATIENCE))?;
        }
    }

    /// The bytes are there, but in warm pieces of the wrong sizes.
    fn remedy_host<'a>(
        self: &'a Arc<Self>,
        ledger: Ledger<'a>,
        remedies: &mut Remedies,
        wait: Wait,
    ) -> Result<bool> {
        let heap = Heap::host(&self.region);
        let claimed = if remedies.trims_left > 0 { heap.claim_warm()? } else { Vec::new() };
        if !claimed.is_empty() {
            remedies.trims_left -= 1;
            return self.trim(ledger, claimed, wait).map(|()| true);
        }
        drop(ledger);
        nap_if(heap.pool.trimming.get() > 0, remedies.trimming)
    }

    fn remedy_device(
        self: &Arc<Self>,
        device: Device,
        unserved: &[Request],
        remedies: &mut Remedies,
        wait: Wait,
    ) -> Result<bool> {
        let place = unserved[0].place;
        let heap = Heap::new(&self.region, place.pool)?;
        let (least, wanted) =
            (heap.footprint(unserved[0].payload), footprint(&heap, place, unserved));
        if self.grow((place.pool, device), least, wanted, wait)? {
            return Ok(true);
        }
        let is_ours = |segment: &Segment| segment.pool.get() as usize == place.pool;
        if remedies.trims_left > 0 && self.ledger(wait)?.remove_segments(is_ours)? {
            remedies.trims_left -= 1;
            self.unmap(false);
            return Ok(true);
        }
        nap_if(heap.pool.quarantined.get() > 0, remedies.quarantine)
    }
}

/// Sleeps a little if there is hope, and time. Returns whether it did.
fn nap_if(is_hopeful: bool, wait: Wait) -> Result<bool> {
    if !is_hopeful || wait.next_sleep().is_none() {
        return Ok(false);
    }
    wait.sleep(|| thread::sleep(Duration::from_millis(5))).map(|()| true)
}
