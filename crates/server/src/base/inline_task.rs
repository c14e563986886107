//! Tasks that pass responses on: to an ensemble's next step, or to the model that called.
//!
//! Waking another thread would take longer than such a task's whole turn. So a task that is woken
//! inside [`drive`] runs on that same thread, once the work is done and its locks are free.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;

use async_task::{Runnable, Task};
use futures_util::task::AtomicWaker;
use futures_util::{Stream, StreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::coop::unconstrained;

use crate::model::call::Event;
use crate::wire::payload::Payload;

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

/// The same events, taken from `source` until `most` of their cost is waiting to be read.
pub fn read_ahead(
    runtime: &Handle,
    mut source: impl Stream<Item = Event<Payload>> + Send + Unpin + 'static,
    most: usize,
) -> impl Stream<Item = Event<Payload>> + Send {
    let ((sender, mut events), window) =
        (mpsc::unbounded_channel(), Arc::new(CreditWindow::new(most)));
    let theirs = window.clone();
    let reader = spawn(runtime, async move {
        while let Some(event) = source.next().await {
            theirs.charge(event.cost);
            let _ = sender.send(event);
            theirs.room().await;
        }
    });
    let events = stream::poll_fn(move |context| {
        let _keeps_reading = &reader;
        events.poll_recv(context)
    });
    events.inspect(move |event| window.credit(event.cost))
}

/// How far one task is ahead of whoever takes its responses, in [`crate::Answer::cost`].
pub struct CreditWindow {
    size: usize,
    ahead: AtomicUsize,
    sender: AtomicWaker,
}

impl CreditWindow {
    pub fn new(size: usize) -> Self {
        Self { size, ahead: AtomicUsize::new(0), sender: AtomicWaker::new() }
    }

    /// Before the response is sent, or its credit could come first.
    pub fn charge(&self, cost: usize) {
        self.ahead.fetch_add(cost, SeqCst);
    }

    pub fn credit(&self, cost: usize) {
        let _ = self.ahead.fetch_update(SeqCst, SeqCst, |ahead| Some(ahead.saturating_sub(cost)));
        self.sender.wake();
    }

    pub async fn room(&self) {
        poll_fn(|context| {
            self.sender.register(context.waker());
            if self.ahead.load(SeqCst) < self.size { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
