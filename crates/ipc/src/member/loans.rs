//! The device memory that this process has lent and borrowed, and the end of its loans.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::thread;
use std::time::{Duration, Instant};

use tensorferry_core::process::{PerProcess, at_exit, locked};
use tensorferry_core::{Address, Device, Result, Storage, Wait};

use super::{Hold, Member, Members};
use crate::layout::Block;

/// How long a lender that is exiting waits for an unread loan to be taken.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(2);

/// How long it waits for borrowers before it says so.
const WARN_AFTER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Loans {
    /// By member and storage.
    pub given: BTreeMap<(usize, usize), (Hold, Arc<Storage>)>,
    /// Where borrowed memory is, so that it is known again when it comes back as a bare pointer.
    /// Each has its length and how often it was borrowed.
    pub taken: BTreeMap<BorrowKey, (usize, usize)>,
}

/// A member, a device, the memory's address, and the start of the loan's block.
pub type BorrowKey = (usize, Device, Address, u64);

impl Loans {
    pub fn lock() -> MutexGuard<'static, Self> {
        static LOANS: PerProcess<Mutex<Loans>> = PerProcess::new();
        locked(LOANS.get())
    }
}

/// For a process that is exiting: waits until nobody has what it lent, and says so if that takes
/// long.
pub fn end_loans(wait: Wait) -> Result<()> {
    if Loans::lock().given.is_empty() {
        return Ok(());
    }
    let members = Members::lock().living();
    // Two lenders may each have the other's tensor.
    let borrowed: Vec<_> = Loans::lock().taken.keys().copied().collect();
    for (key, device, _, start) in borrowed {
        wait.run(|| device.synchronize())?;
        let member = members.iter().find(|member| member.key() == key);
        if let Some(hold) = member.and_then(|member| Hold::covering(member, start, 0)) {
            hold.member.release(hold.id);
        }
    }
    let (started, mut has_told) = (Instant::now(), false);
    for member in members.iter().filter(|member| member.slot().is_some()) {
        loop {
            let (mut pids, is_unread) =
                member.close_loans(started.elapsed() > UNREAD_TIMEOUT, wait)?;
            if pids.is_empty() && !is_unread {
                break;
            }
            if !has_told && !pids.is_empty() && started.elapsed() > WARN_AFTER {
                pids.sort_unstable();
                pids.dedup();
                let ours = std::process::id();
                let _ = writeln!(
                    io::stderr(),
                    "tensorferry: process {ours} is waiting to exit until the processes {pids:?} \
                     have dropped the tensors that it lent"
                );
                has_told = true;
            }
            wait.sleep(|| thread::sleep(Duration::from_millis(5)))?;
        }
    }
    Ok(())
}

/// Has `exit` end the loans.
pub fn end_loans_at_exit() {
    static REGISTERED: Once = Once::new();
    extern "C" fn end() {
        let _ = end_loans(Wait::FOREVER);
    }
    REGISTERED.call_once(|| at_exit(end));
}

impl Member {
    /// Closes the loans that no other process has, so that a later receiver gets an error. Returns
    /// the pids of the borrowers, and whether a loan that is left is still unread.
    fn close_loans(&self, with_unread: bool, wait: Wait) -> Result<(Vec<u32>, bool)> {
        let guard = self.lock(wait)?;
        guard.reap()?;
        let (table, loans) = (self.region.members(), Loans::lock());
        let (mut borrowers, mut is_unread) = (Vec::new(), false);
        for (hold, _) in loans.given.values().filter(|(hold, _)| hold.member.key() == self.key()) {
            let block = hold.block()?;
            if block.has_holder_besides(Some(guard.slot)) {
                let others = block.holders().filter(|&slot| slot != guard.slot);
                borrowers.extend(others.map(|slot| table.pid(slot)));
            } else if block.queued.get() == 0
                || with_unread
                || !table.has_living_besides(guard.slot)
            {
                block.next_entry.set(1);
            } else {
                is_unread = true;
            }
        }
        Ok((borrowers, is_unread))
    }

    /// Lets go of the memory that nobody borrows any more.
    pub fn reclaim_loans(&self, wait: Wait) -> Result<()> {
        let ours = (self.key(), 0)..=(self.key(), usize::MAX);
        if Loans::lock().given.range(ours.clone()).next().is_none() {
            return Ok(());
        }
        let guard = self.lock(wait)?;
        let is_over = |block: Block| {
            block.queued.get() == 0
                && !block.has_holder_besides(Some(guard.slot))
                && !block.is_tainted()
        };
        let over: Vec<_> = (Loans::lock().given)
            .extract_if(ours, |_, (hold, storage)| {
                hold.is_last_in_process()
                    && hold.block().is_ok_and(is_over)
                    && !storage.device().releases_are_paused()
            })
            .collect();
        // Freeing the memory may run anything.
        drop((guard, over));
        Ok(())
    }
}
