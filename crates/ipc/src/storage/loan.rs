//! Sending device memory that is not the arena's, with no copy.
//!
//! A loan is a small block that describes the memory. It is held, queued, forwarded and reaped like
//! any other; the lender keeps the memory until it finds itself the block's only holder.

use std::collections::btree_map::Entry;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorferry_core::{Abilities, Address, Error, Loan, Result, Storage, Tensor, Wait};

use super::{Flavor, find_hold};
use crate::heap::Request;
use crate::layout::{Identity, Kind, MemberId};
use crate::member::{BorrowKey, Hold, Loans, Member, end_loans_at_exit};
use crate::sys::{Bytes, decode, encode};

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

/// A view of a device tensor that travels by reference although it is not in an arena.
///
/// This process keeps the memory until every receiver has dropped it or died, and a normal exit
/// waits for that. A tensor that is in an arena needs no loan, and is returned as it is.
pub fn lend(tensor: &Tensor) -> Result<Tensor> {
    lend_as(tensor, Flavor::Native)
}

/// Like [`lend`], for a tensor that Python receivers get as `flavor`.
pub fn lend_as(tensor: &Tensor, flavor: Flavor) -> Result<Tensor> {
    let (device, span) = (tensor.device(), tensor.span());
    if span.is_empty() || lent_flavor(tensor).is_some() || find_hold(tensor).is_some() {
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
        if let Entry::Occupied(mut taken) = Loans::lock().taken.entry(self.key) {
            taken.get_mut().1 -= 1;
            if taken.get().1 == 0 {
                taken.remove();
            }
        }
        // SAFETY: the storage is gone, and the device has finished with it.
        unsafe { driver.give_back(device.index(), self.allocation) }
    }
}

/// The loan of a tensor that [`lend`] made, and the offset of its first element in it.
pub fn offer_loan(
    member: &Arc<Member>,
    tensor: &Tensor,
    wait: Wait,
) -> Result<Option<(Hold, usize)>> {
    let storage = tensor.storage();
    let offset = tensor.data_ptr() as Address - storage.address();
    if let Some(Returned(hold, _)) = storage.owner() {
        return Ok((hold.member.key() == member.key()).then(|| (hold.clone(), offset)));
    }
    let Some(Lent { loan, .. }) = storage.owner() else { return Ok(None) };
    let key = (member.key(), Arc::as_ptr(storage) as usize);
    if let Some((hold, _)) = Loans::lock().given.get(&key) {
        return Ok(Some((hold.clone(), offset)));
    }
    // A loop that lends must not have to wait for the janitor to get its memory back.
    member.reclaim_loans(wait)?;
    let (lender, device) = (member.id()?.0, Identity::of(tensor.device())?);
    let (Loan { handle, offset: start }, mut info) = (*loan, Bytes::new());
    encode(&mut info, &LoanInfo { lender, device, handle, offset: start, len: storage.nbytes() });
    let reservation = member.reserve(&[Request::host(Kind::Loan, info.len())], wait)?;
    reservation.blocks[0].next_entry.set(0);
    // SAFETY: the block is ours alone, and has that many bytes.
    unsafe { reservation.blocks[0].contents_mut()? }.copy_from_slice(&info);
    let hold = reservation.into_hold();
    member.start_janitor();
    end_loans_at_exit();
    let kept =
        Loans::lock().given.entry(key).or_insert_with(|| (hold.clone(), storage.clone())).0.clone();
    Ok(Some((kept, offset)))
}

/// The loan that a borrowed tensor is in, and the offset of its first element in it.
pub fn borrowed_loan(member: &Arc<Member>, tensor: &Tensor) -> Option<(Hold, usize)> {
    let (key, device, span) = (member.key(), tensor.device(), tensor.span());
    let loans = Loans::lock();
    let mut below = loans.taken.range((key, device, 0, 0)..=(key, device, span.start, u64::MAX));
    let (&(.., address, start), _) =
        below.rfind(|&(&(_, _, at, _), &(len, _))| span.end <= at + len)?;
    Some((Hold::covering(member, start, 0)?, tensor.data_ptr() as Address - address))
}

/// The memory of a loan that we hold. It calls the driver.
pub fn borrow_storage(member: &Arc<Member>, hold: Hold) -> Result<Arc<Storage>> {
    let block = hold.block()?;
    // SAFETY: we hold the block, and nobody writes it once it is sent.
    let info: LoanInfo = decode(&mut unsafe { block.contents()? })?;
    // No driver opens its own process's handle.
    let is_this = |(lent, _): &&(Hold, _)| (lent.member.key(), lent.id) == (member.key(), hold.id);
    let own = Loans::lock().given.values().find(is_this).map(|(_, storage)| storage.clone());
    if let Some(own) = own {
        // SAFETY: the lent storage keeps the memory.
        return Ok(unsafe {
            Storage::wrap(own.device(), own.address(), own.nbytes(), Returned(hold, own))
        });
    }
    let is_open = block.next_entry.get() == 0;
    let check_lender = || {
        let lives = is_open && member.region.members().lives(MemberId(info.lender));
        let text = "a tensor is lost: the process that lent it has ended";
        if lives { Ok(()) } else { Err(Error::PeerDied(text.into())) }
    };
    check_lender()?;
    let device = info.device.find()?;
    let borrowed = device.driver()?.borrow(device.index(), &info.handle);
    let allocation = borrowed.or_else(|error| check_lender().and(Err(error)))?;
    let key = (member.key(), device, allocation + info.offset, hold.start);
    Loans::lock().taken.entry(key).or_insert((info.len, 0)).1 += 1;
    let owner = Borrowed { key, allocation, _hold: hold };
    // SAFETY: the lender exported this range, and keeps it while we hold the loan.
    let storage = unsafe { Storage::wrap(device, key.2, info.len, owner) };
    // Giving back may block, so it must happen on the device's own thread.
    storage.record_stream(&device.current_stream());
    storage.release_in_background();
    Ok(storage)
}
