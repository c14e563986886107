//! Sending device memory that is not the arena's, with no copy.
//!
//! A loan is a small block that describes the memory. It is held, queued, forwarded and reaped like
//! any other; the lender keeps the memory until it finds itself the block's only holder.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};
use std::{slice, thread};

use serde::{Deserialize, Serialize};
use tensorferry_core::process::{PerProcess, locked};
use tensorferry_core::{Abilities, Address, Device, Error, Loan, Result, Storage, Tensor, Wait};

use crate::layout::block::{Block, Kind};
use crate::layout::identity::Identity;
use crate::layout::member_table::{MemberId, MemberTable};
use crate::member::hold::Hold;
use crate::member::reserve::Request;
use crate::member::state::{Member, Members};
use crate::message::builder::{Bytes, decode, encode};
use crate::{Arena, Flavor};

/// How long a lender that is exiting waits for an unread loan to be taken.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(2);

/// How long it waits for borrowers before it says so.
const WARN_AFTER: Duration = Duration::from_millis(500);

/// The owner of a storage that [`lend`] made.
struct Lent {
    loan: Loan,
    flavor: Flavor,
    _source: Tensor,
}

/// The contents of a `Loan` block.
#[derive(Serialize, Deserialize)]
struct LoanInfo {
    lender: u32,
    device: Identity,
    #[serde(with = "serde_bytes")]
    handle: tensorferry_core::LoanHandle,
    offset: usize,
    len: usize,
}

#[derive(Default)]
struct Loans {
    /// By member and storage.
    given: BTreeMap<(usize, usize), (Hold, Arc<Storage>)>,
    /// Where borrowed memory is, so that it is known again when it comes back as a bare pointer.
    /// Each has its length and how often it was borrowed.
    taken: BTreeMap<BorrowKey, (usize, usize)>,
}

/// A member, a device, the memory's address, and the start of the loan's block.
type BorrowKey = (usize, Device, Address, u64);

fn loans() -> MutexGuard<'static, Loans> {
    static LOANS: PerProcess<Mutex<Loans>> = PerProcess::new();
    locked(LOANS.get())
}

/// A view of a device tensor that travels by reference although it is not in an arena.
///
/// This process keeps the memory until every receiver has dropped it or died, and a normal exit
/// waits for that. A tensor that is in an arena needs no loan, and is returned as it is.
pub fn lend(tensor: &Tensor) -> Result<Tensor> {
    lend_as(tensor, Flavor::Native)
}

/// The same, for a tensor that Python receivers get as `flavor`.
pub fn lend_as(tensor: &Tensor, flavor: Flavor) -> Result<Tensor> {
    let (device, span) = (tensor.device(), tensor.span());
    if span.is_empty() || lent_flavor(tensor).is_some() || Arena::containing(tensor).is_some() {
        return Ok(tensor.clone());
    }
    let refuse = |reason: String| {
        Error::Device(format!("cannot lend {tensor:?}: {reason}; send it as it is, for one copy"))
    };
    if !device.can(Abilities::LENDING) {
        return Err(refuse(format!(
            "{} has no way to export memory that it was not given",
            device.device_type()
        )));
    }
    // SAFETY: the span is live memory of the device.
    let loan = unsafe { device.driver()?.lend(device.index(), span.start, span.len()) };
    let owner =
        Lent { loan: loan.map_err(|it| refuse(it.to_string()))?, flavor, _source: tensor.clone() };
    // SAFETY: the owner keeps the tensor's elements.
    let view = unsafe {
        Tensor::wrap(device, tensor.data_ptr() as Address, tensor.layout().clone(), owner)
    };
    Ok(view.with_read_only(tensor.is_read_only()))
}

/// What a tensor that [`lend_as`] made arrives as.
pub fn lent_flavor(tensor: &Tensor) -> Option<Flavor> {
    tensor.storage().owner::<Lent>().map(|lent| lent.flavor)
}

/// The owner of a storage that has come back to its lender.
struct Returned(Hold, #[expect(dead_code)] Arc<Storage>);

/// The owner of a borrowed storage.
struct Borrowed {
    key: BorrowKey,
    allocation: Address,
    /// Released last: the lender may free the memory as soon as it is.
    _hold: Hold,
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let (_, device, ..) = self.key;
        let Ok(driver) = device.driver() else { return };
        {
            let taken = &mut loans().taken;
            if taken.get_mut(&self.key).is_some_and(|(_, count)| {
                *count -= 1;
                *count == 0
            }) {
                taken.remove(&self.key);
            }
        }
        // SAFETY: the storage is gone, and the device has finished with it.
        unsafe { driver.give_back(device.index(), self.allocation) }
    }
}

/// For a process that is exiting: waits until nobody has what it lent, and says so if that takes
/// long.
pub fn end_loans(wait: Wait) -> Result<()> {
    if loans().given.is_empty() {
        return Ok(());
    }
    let members = Members::lock().living();
    // Two lenders may each have the other's tensor.
    let borrowed: Vec<_> = loans().taken.keys().copied().collect();
    for (key, device, _, start) in borrowed {
        wait.run(|| device.synchronize())?;
        let member = members.iter().find(|member| member.key() == key);
        if let Some(hold) = member.and_then(|member| Hold::covering(member, start, 0)) {
            hold.member.release(hold.block);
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

/// Handlers run last first, so a driver's own comes after this one.
fn end_loans_at_exit() {
    static REGISTERED: Once = Once::new();
    extern "C" fn end() {
        let _ = end_loans(Wait::FOREVER);
    }
    // SAFETY: the handler is a plain function that stays loaded.
    REGISTERED.call_once(|| unsafe {
        libc::atexit(end);
    });
}

impl Member {
    /// The loan of a tensor that [`lend`] made, and the offset of its first element in it.
    pub fn offer(self: &Arc<Self>, tensor: &Tensor, wait: Wait) -> Result<Option<(Hold, usize)>> {
        let storage = tensor.storage();
        let offset = tensor.data_ptr() as Address - storage.address();
        if let Some(Returned(hold, _)) = storage.owner() {
            return Ok((hold.member.key() == self.key()).then(|| (hold.clone(), offset)));
        }
        let Some(Lent { loan, .. }) = storage.owner() else { return Ok(None) };
        let key = (self.key(), Arc::as_ptr(storage) as usize);
        if let Some((hold, _)) = loans().given.get(&key) {
            return Ok(Some((hold.clone(), offset)));
        }
        // A loop that lends must not have to wait for the janitor to get its memory back.
        self.reclaim_loans(wait)?;
        let (lender, device) = (self.id()?.0, Identity::of(tensor.device())?);
        let (Loan { handle, offset: start }, mut info) = (*loan, Bytes::new());
        encode(
            &mut info,
            &LoanInfo { lender, device, handle, offset: start, len: storage.nbytes() },
        );
        let reservation = self.reserve(&[Request::host(Kind::Loan, info.len())], wait)?;
        reservation.blocks[0].next_entry.set(0);
        let (address, len) = reservation.blocks[0].bytes()?;
        // SAFETY: the block is ours alone, and has that many bytes.
        unsafe { slice::from_raw_parts_mut(address as *mut u8, len) }.copy_from_slice(&info);
        let hold = reservation.into_hold();
        self.start_janitor();
        end_loans_at_exit();
        let kept =
            loans().given.entry(key).or_insert_with(|| (hold.clone(), storage.clone())).0.clone();
        Ok(Some((kept, offset)))
    }

    /// The loan that a borrowed tensor is in, and the offset of its first element in it.
    pub fn loan_of(self: &Arc<Self>, tensor: &Tensor) -> Option<(Hold, usize)> {
        let (key, device, span) = (self.key(), tensor.device(), tensor.span());
        let loans = loans();
        let mut below =
            loans.taken.range((key, device, 0, 0)..=(key, device, span.start, u64::MAX));
        let (&(.., address, start), _) = below.rfind(|(it, (len, _))| span.end <= it.2 + len)?;
        Some((Hold::covering(self, start, 0)?, tensor.data_ptr() as Address - address))
    }

    /// The memory of a loan that we hold. It calls the driver.
    pub fn borrow(self: &Arc<Self>, hold: Hold) -> Result<Arc<Storage>> {
        let (address, len) = self.region.block(hold.block)?.bytes()?;
        // SAFETY: we hold the block, and nobody writes it once it is sent.
        let info: LoanInfo =
            decode(&mut unsafe { slice::from_raw_parts(address as *const u8, len) })?;
        // No driver opens its own process's handle.
        let is_this = |it: &&(Hold, _)| (it.0.member.key(), it.0.block) == (self.key(), hold.block);
        let own = loans().given.values().find(is_this).map(|(_, storage)| storage.clone());
        if let Some(own) = own {
            // SAFETY: the lent storage keeps the memory.
            return Ok(unsafe {
                Storage::wrap(own.device(), own.address(), own.nbytes(), Returned(hold, own))
            });
        }
        let is_open = self.region.block(hold.block)?.next_entry.get() == 0;
        let check_lender =
            || match is_open && MemberTable(&self.region).lives(MemberId(info.lender)) {
                true => Ok(()),
                false => Err(Error::PeerDied(
                    "a tensor is lost: the process that lent it has ended".into(),
                )),
            };
        check_lender()?;
        let device = info.device.find()?;
        let borrowed = device.driver()?.borrow(device.index(), &info.handle);
        let allocation = borrowed.or_else(|error| check_lender().and(Err(error)))?;
        let key = (self.key(), device, allocation + info.offset, hold.start);
        loans().taken.entry(key).or_insert((info.len, 0)).1 += 1;
        let owner = Borrowed { key, allocation, _hold: hold };
        // SAFETY: the lender exported this range, and keeps it while we hold the loan.
        let storage = unsafe { Storage::wrap(device, key.2, info.len, owner) };
        // Giving back may block, so it must happen on the device's own thread.
        storage.record_stream(&device.current_stream());
        storage.release_in_background();
        Ok(storage)
    }

    /// Closes the loans that no other process has, so that a later receiver gets an error. Returns
    /// the pids of the borrowers, and whether a loan that is left is still unread.
    fn close_loans(&self, with_unread: bool, wait: Wait) -> Result<(Vec<u32>, bool)> {
        let guard = self.lock(wait)?;
        guard.reap()?;
        let (table, loans) = (MemberTable(&self.region), loans());
        let (mut borrowers, mut is_unread) = (Vec::new(), false);
        for (hold, _) in loans.given.values().filter(|it| it.0.member.key() == self.key()) {
            let block = self.region.block(hold.block)?;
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
        if loans().given.range(ours.clone()).next().is_none() {
            return Ok(());
        }
        let guard = self.lock(wait)?;
        let is_over = |block: Block| {
            block.queued.get() == 0
                && !block.has_holder_besides(Some(guard.slot))
                && !block.is_tainted()
        };
        let over: Vec<_> = (loans().given)
            .extract_if(ours, |_, (hold, storage)| {
                hold.is_last_in_process()
                    && self.region.block(hold.block).is_ok_and(is_over)
                    && !storage.device().releases_are_paused()
            })
            .collect();
        // Freeing the memory may run anything.
        drop((guard, over));
        Ok(())
    }
}
