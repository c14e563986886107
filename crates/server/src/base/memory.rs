//! Counting who holds memory, and the budget for requests and responses on the server's heap.

use std::fmt::Display;
use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use tensorferry_core::size;
use tensorferry_protocol::{Code, Failure, Result};

/// A request or a response that takes no more heap than this is not charged for it.
pub const UNCHARGED_BYTES: usize = 64 << 10;

/// Whether one holder may have `held` bytes of a pool in which `free` are left. Alone it gets three
/// quarters, a second one three quarters of the rest, and so on: nobody takes the last.
pub fn is_fair(held: usize, free: usize) -> bool {
    held <= free.saturating_mul(3)
}

/// The sum of some [`Charge`]s.
#[derive(Clone, Default)]
pub struct Meter(Arc<Total>);

#[derive(Default)]
struct Total {
    bytes: AtomicUsize,
    whole: Option<Meter>,
}

/// Bytes that count on a [`Meter`] until this is dropped. The default counts nothing, for free.
#[derive(Default)]
pub struct Charge {
    meter: Option<Meter>,
    bytes: usize,
}

impl Meter {
    /// A meter whose charges count on this one too.
    pub fn part(&self) -> Self {
        Self(Arc::new(Total { bytes: AtomicUsize::new(0), whole: Some(self.clone()) }))
    }

    pub fn total(&self) -> usize {
        self.0.bytes.load(Relaxed)
    }

    fn totals(&self) -> impl Iterator<Item = &AtomicUsize> {
        successors(Some(self), |meter| meter.0.whole.as_ref()).map(|meter| &meter.0.bytes)
    }

    pub fn charge(&self, bytes: usize) -> Charge {
        let mut charge = Charge::default();
        self.add(&mut charge, bytes);
        charge
    }

    /// Raises a charge that is empty, or on this meter.
    pub fn add(&self, charge: &mut Charge, bytes: usize) {
        if bytes > 0 {
            for total in charge.meter.get_or_insert_with(|| self.clone()).totals() {
                total.fetch_add(bytes, Relaxed);
            }
            charge.bytes += bytes;
        }
    }
}

impl Charge {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Wraps `bytes` so that they keep the charge for as long as any part of them lives.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Charged {
            bytes: Bytes,
            _charge: Charge,
        }
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        if self.is_empty() { bytes } else { Bytes::from_owner(Charged { bytes, _charge: self }) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        for total in self.meter.iter().flat_map(Meter::totals) {
            total.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// The heap for requests that are being received, unpacked or decoded, and for what waits for a
/// model or for its clients.
pub struct Budget {
    pub meter: Meter,
    limit: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { meter: Meter::default(), limit }
    }

    /// Raises one request's charge, unless that is more than is fair.
    pub fn reserve(&self, charge: &mut Charge, bytes: usize) -> Result<()> {
        // Charged first, so that two threads cannot both take the same room.
        self.meter.add(charge, bytes);
        if is_fair(charge.bytes, self.free()) {
            Ok(())
        } else {
            Err(self.refuse("this request", charge.bytes))
        }
    }

    pub fn free(&self) -> usize {
        self.limit.saturating_sub(self.meter.total())
    }

    pub fn refuse(&self, holder: impl Display, bytes: usize) -> Failure {
        let [bytes, free, limit] = [bytes, self.free(), self.limit].map(|it| size(it as u64));
        Code::Unavailable.because(format_args!(
            "{holder} is over its share of the server's buffers: it takes {bytes}, with {free} free \
             of {limit} (half of --arena-size, or three times the largest input size)"
        ))
    }
}

/// Bytes that grow as they arrive, within the [`Budget`].
pub struct Buffer<'a> {
    budget: &'a Budget,
    bytes: Vec<u8>,
    charge: Charge,
    /// It reserves no more than this ahead of need.
    expected: usize,
}

impl<'a> Buffer<'a> {
    pub fn new(budget: &'a Budget, expected: usize) -> Self {
        Self { budget, bytes: Vec::new(), charge: Charge::default(), expected }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn push(&mut self, piece: &[u8]) -> Result<()> {
        let needed = self.bytes.len() + piece.len();
        if needed > self.charge.bytes {
            self.grow_to((2 * needed).min(self.expected).max(needed))?;
        }
        self.bytes.extend_from_slice(piece);
        Ok(())
    }

    pub fn grow_to(&mut self, capacity: usize) -> Result<()> {
        let more = capacity.saturating_sub(self.charge.bytes);
        self.budget.reserve(&mut self.charge, more)?;
        // Under `ulimit` the system may refuse first, and that must not abort the server.
        let reserved = self.bytes.try_reserve_exact(capacity - self.bytes.len());
        reserved.map_err(|_| Code::Unavailable.because("the server is out of memory"))
    }

    pub fn into_bytes(self) -> Bytes {
        self.charge.attach(self.bytes.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_requests_leave_room_and_give_all_back() {
        let budget = Budget::new(1600);
        let take = |len| {
            let mut buffer = Buffer::new(&budget, len);
            buffer.push(&vec![0; len]).map(|()| buffer.into_bytes())
        };
        let held = [1201, 1200, 301, 300].map(take);
        assert_eq!(held.each_ref().map(Result::is_ok), [false, true, false, true]);
        assert_eq!(budget.meter.total(), 1500);
        drop(held);
        assert_eq!(budget.meter.total(), 0);
    }
}
