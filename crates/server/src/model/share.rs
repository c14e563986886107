//! Each model's share of the arena's host memory, and of the server's heap.
//!
//! A model holds the inputs that are on their way to it, whatever its workers keep, and the outputs
//! that its clients have yet to take. The server counts the first and the last. It asks the arena
//! for the rest, and only when that is so full that somebody could be over their share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorferry_core::{Wait, size};
use tensorferry_protocol::{Code, Failure, Result};

use super::Model;
use crate::base::{Charge, Level, POLL_INTERVAL, Shared, UNCHARGED_BYTES, is_fair};
use crate::scheduler::Scheduler;
use crate::wire::payload;

/// What each process holds of the arena.
#[derive(Default)]
pub struct Usage(HashMap<u32, u64>);

impl Usage {
    pub fn measure(shared: &Shared) -> Result<Self> {
        shared
            .arena
            .host_bytes_by_pid(Wait::at_most(POLL_INTERVAL))
            .map(Self)
            .map_err(payload::failure)
    }

    pub fn of(&self, model: &Model) -> usize {
        let workers = model
            .scheduler()
            .into_iter()
            .flat_map(Scheduler::pids)
            .filter_map(|pid| self.0.get(&pid));
        let held = model.share.total() + workers.sum::<u64>() as usize;
        // A block that is passing from one to the other counts twice.
        held.min(model.shared.arena.host_bytes_used() as usize)
    }
}

impl Model {
    /// Raises `charge` by `len` bytes that are about to be allocated, if they are within the share.
    pub fn reserve(&self, charge: &mut Charge, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let fits = |held: usize| is_fair(held + len, self.free().saturating_sub(len));
        if !fits(self.shared.arena.host_bytes_used() as usize) {
            let usage = Usage::measure(&self.shared)?;
            if !fits(usage.of(self)) && (len > self.free() || !self.is_alone()) {
                return Err(self.refuse(len, &usage));
            }
        }
        self.share.add(charge, len);
        Ok(())
    }

    /// Refuses `len` bytes that another model has put in the arena, if this one is over its share.
    pub fn check_share(&self, len: usize) -> Result<()> {
        let fits = |held| is_fair(held, self.free());
        if len == 0 || fits(self.shared.arena.host_bytes_used() as usize) || self.is_alone() {
            return Ok(());
        }
        let usage = Usage::measure(&self.shared)?;
        if fits(usage.of(self)) { Ok(()) } else { Err(self.refuse(len, &usage)) }
    }

    /// Refuses `len` bytes of its own outputs, if too many wait for the model or for its clients.
    /// What its workers hold does not count: they have made these very bytes.
    pub fn check_backlog(&self, len: usize) -> Result<()> {
        let fits = || is_fair(self.share.total(), self.free());
        if len == 0 || fits() || self.is_alone() {
            return Ok(());
        }
        let usage = Usage::measure(&self.shared)?;
        if fits() { Ok(()) } else { Err(self.refuse(len, &usage)) }
    }

    /// Charges a request that waits for the model, or an encoded response that waits for its
    /// client.
    pub fn charge_heap(&self, len: usize) -> Charge {
        if len <= UNCHARGED_BYTES {
            return Charge::default();
        }
        // A response may be larger than the whole budget, and must not leave others with none.
        self.heap.charge(len.min(self.shared.budget.free() / 4 * 3))
    }

    /// Refuses `len` bytes that would take the model past its share, unless it holds none.
    pub fn check_heap(&self, len: usize) -> Result<()> {
        if len <= UNCHARGED_BYTES {
            return Ok(());
        }
        let (budget, held) = (&self.shared.budget, self.heap.total());
        if held == 0 || is_fair(held + len, budget.free().saturating_sub(len)) {
            return Ok(());
        }
        let holder = format_args!("model '{}'", self.signature.model);
        Err(self.report(budget.refuse(holder, held)))
    }

    fn free(&self) -> usize {
        let arena = &self.shared.arena;
        arena.limit().saturating_sub(arena.host_bytes_used()) as usize
    }

    /// Every loaded model.
    fn neighbors(&self) -> Vec<Arc<Model>> {
        self.repository.upgrade().map(|it| it.models(None)).unwrap_or_default()
    }

    fn is_alone(&self) -> bool {
        let models = self.neighbors();
        models.iter().all(|other| std::ptr::eq(&**other, self))
    }

    #[cold]
    fn refuse(&self, len: usize, usage: &Usage) -> Failure {
        let (name, held) = (&self.signature.model, usage.of(self));
        let models = self.neighbors();
        let holders = models.iter().map(|model| (usage.of(model), &model.signature.model));
        let verdict = match holders.max().filter(|&(most, _)| most > held) {
            Some((most, holder)) => {
                format!("the arena is full, and model '{holder}' holds {} of it", size(most as u64))
            }
            None => format!("model '{name}' is over its share of the arena"),
        };
        let [held, len, free] = [held, len, self.free()].map(|bytes| size(bytes as u64));
        let cause = format!(
            "{verdict}: '{name}' holds {held} and asks for {len}, with {free} free of {} \
             (--arena-size)",
            size(self.shared.arena.limit())
        );
        self.report(Code::Unavailable.because(cause))
    }

    fn report(&self, refusal: Failure) -> Failure {
        self.counters.memory_refusals.fetch_add(1, Relaxed);
        self.shared.is_short_of_memory.store(true, Relaxed);
        if self.refusal_log.is_due() {
            self.shared.log.write(Level::Warning, &refusal);
        }
        refusal
    }
}
