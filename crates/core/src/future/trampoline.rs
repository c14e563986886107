//! Running work that makes more work, in a bounded stack.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

const MAX_DEPTH: usize = 16;

type Backlog = VecDeque<Box<dyn FnOnce()>>;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    // Without a destructor, so it works while its thread ends. It is freed whenever it empties.
    static BACKLOG: ManuallyDrop<RefCell<Backlog>> =
        const { ManuallyDrop::new(RefCell::new(VecDeque::new())) };
}

struct Level(usize);

impl Drop for Level {
    fn drop(&mut self) {
        DEPTH.set(self.0);
    }
}

/// Runs `work` now, unless this call is nested deep in others like it: then it runs as soon as the
/// innermost of those has finished its own.
#[inline]
pub fn run_flat(work: impl FnOnce() + 'static) {
    let depth = DEPTH.get();
    if depth >= MAX_DEPTH {
        return BACKLOG.with(|backlog| backlog.borrow_mut().push_back(Box::new(work)));
    }
    let _level = Level(DEPTH.replace(depth + 1));
    work();
    if depth + 1 == MAX_DEPTH {
        while catch_up() {}
    }
}

/// Runs one piece of work that was put off, if there is any. A thread does so before it blocks,
/// since that may be the very work that it waits for.
pub(super) fn catch_up() -> bool {
    let next = BACKLOG.with(|backlog| {
        let next = backlog.borrow_mut().pop_front();
        if next.is_none() {
            backlog.take();
        }
        next
    });
    next.map(|work| work()).is_some()
}
