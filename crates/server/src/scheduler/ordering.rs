//! `preserve_ordering`: responses leave in the order in which their requests were begun.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::base::locked;

type DeferredSend = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct ResponseOrder(Mutex<Slots>);

#[derive(Default)]
struct Slots {
    /// The number of the slot at the front.
    first: u64,
    open: VecDeque<Held>,
}

#[derive(Default)]
struct Held {
    deliveries: Vec<DeferredSend>,
    is_over: bool,
}

/// One request's place in the order. It is over when it is dropped, however the request ended.
pub struct OrderSlot {
    ordering: Arc<ResponseOrder>,
    number: u64,
}

impl ResponseOrder {
    pub fn next_slot(self: &Arc<Self>) -> Arc<OrderSlot> {
        let mut slots = locked(&self.0);
        let number = slots.first + slots.open.len() as u64;
        slots.open.push_back(Held::default());
        Arc::new(OrderSlot { ordering: self.clone(), number })
    }
}

impl OrderSlot {
    /// Calls `deliver` once this slot and all before it are over.
    pub fn hold(&self, deliver: impl FnOnce() + Send + 'static) {
        locked(&self.ordering.0).held(self.number).deliveries.push(Box::new(deliver));
    }
}

impl Slots {
    fn held(&mut self, number: u64) -> &mut Held {
        &mut self.open[(number - self.first) as usize]
    }
}

impl Drop for OrderSlot {
    fn drop(&mut self) {
        let mut slots = locked(&self.ordering.0);
        slots.held(self.number).is_over = true;
        while let Some(held) = slots.open.pop_front_if(|held| held.is_over) {
            slots.first += 1;
            held.deliveries.into_iter().for_each(|deliver| deliver());
        }
    }
}
