//! Tasks that run on the thread that wakes them. They pass responses to an ensemble's next
//! step, or to the model that called.
//!
//! Waking another thread would take longer than such a task's whole turn. So a task that is woken
//! inside [`drive`] runs on that same thread, once the work is done and its locks are free.

use std::cell::RefCell;
use std::collections::VecDeque;

use async_task::{Runnable, Task};
use tokio::runtime::Handle;
use tokio::task::coop::unconstrained;

thread_local! {
    /// `None` outside [`drive`].
    static WOKEN: RefCell<Option<VecDeque<Runnable>>> = const { RefCell::new(None) };
}

/// Does `work`, and then runs the tasks that it woke. The caller holds no lock.
pub fn drive<T>(work: impl FnOnce() -> T) -> T {
    struct Driving;
    impl Drop for Driving {
        fn drop(&mut self) {
            WOKEN.take();
        }
    }
    if WOKEN.with_borrow(Option::is_some) {
        return work();
    }
    WOKEN.set(Some(VecDeque::new()));
    let (_driving, outcome) = (Driving, work());
    while let Some(task) = WOKEN.with_borrow_mut(|woken| woken.as_mut()?.pop_front()) {
        task.run();
    }
    outcome
}

/// Starts a task, which is cancelled if its handle is dropped. `runtime` runs it whenever it is
/// woken outside [`drive`].
pub fn spawn(runtime: &Handle, task: impl Future<Output = ()> + Send + 'static) -> Task<()> {
    let runtime = runtime.clone();
    let schedule = move |task: Runnable| {
        let mut task = Some(task);
        WOKEN.with_borrow_mut(|woken| woken.iter_mut().for_each(|it| it.extend(task.take())));
        if let Some(task) = task {
            runtime.spawn(async { drive(|| task.run()) });
        }
    };
    // Tokio's budget is for tasks that can yield to it.
    let (first_turn, handle) = async_task::spawn(unconstrained(task), schedule);
    drive(|| first_turn.schedule());
    handle
}
