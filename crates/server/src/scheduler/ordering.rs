//! `preserve_ordering`: responses leave in the order in which their requests were begun.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::base::sync::locked;

type Delivery = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Ordering(Mutex<Turns>);

#[derive(Default)]
struct Turns {
    /// The number of the turn at the front.
    first: u64,
    open: VecDeque<Held>,
}

#[derive(Default)]
struct Held {
    deliveries: Vec<Delivery>,
    is_over: bool,
}

/// One request's place in the order. It is over when it is dropped, however the request ended.
pub struct Turn {
    ordering: Arc<Ordering>,
    number: u64,
}

impl Ordering {
    pub fn next_turn(self: &Arc<Self>) -> Arc<Turn> {
        let mut turns = locked(&self.0);
        let number = turns.first + turns.open.len() as u64;
        turns.open.push_back(Held::default());
        Arc::new(Turn { ordering: self.clone(), number })
    }
}

impl Turn {
    /// Calls `deliver` once this turn and all before it are over.
    pub fn hold(&self, deliver: impl FnOnce() + Send + 'static) {
        locked(&self.ordering.0).held(self.number).deliveries.push(Box::new(deliver));
    }
}

impl Turns {
    fn held(&mut self, number: u64) -> &mut Held {
        &mut self.open[(number - self.first) as usize]
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut turns = locked(&self.ordering.0);
        turns.held(self.number).is_over = true;
        while let Some(held) = turns.open.pop_front_if(|held| held.is_over) {
            turns.first += 1;
            held.deliveries.into_iter().for_each(|deliver| deliver());
        }
    }
}
