//! Futures that know about streams.
//!
//! A future is done when the *host* has its value. The tensors in it may still be being written:
//! completing a future notes where each stream stands, and waiting for it makes the caller's
//! streams wait for those places. Nobody blocks on a device.
//!
//! [`Future`] is for Rust. The Python binding builds its own on the same three parts, so that its
//! garbage collector can see the values and callbacks.

mod completion;
mod readiness;
mod trampoline;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, mem};

pub use completion::Completion;
pub use readiness::{Readiness, check_devices};
pub use trampoline::run_flat;

use crate::process::locked;
use crate::{Device, Error, Result, Tensor, Wait};

/// A value that a [`Future`] can look for tensors in. For a type with none, the implementation
/// is empty.
pub trait HasTensors: Send + Sync + 'static {
    /// Calls `visit` with each tensor.
    #[expect(unused_variables)]
    fn for_each_tensor(&self, visit: &mut dyn FnMut(&Tensor)) {}
}

impl HasTensors for Tensor {
    fn for_each_tensor(&self, visit: &mut dyn FnMut(&Tensor)) {
        visit(self);
    }
}

impl<T: HasTensors> HasTensors for Vec<T> {
    fn for_each_tensor(&self, visit: &mut dyn FnMut(&Tensor)) {
        self.iter().for_each(|item| item.for_each_tensor(visit));
    }
}

impl<T: HasTensors> HasTensors for Option<T> {
    fn for_each_tensor(&self, visit: &mut dyn FnMut(&Tensor)) {
        self.iter().for_each(|item| item.for_each_tensor(visit));
    }
}

impl<A: HasTensors, B: HasTensors> HasTensors for (A, B) {
    fn for_each_tensor(&self, visit: &mut dyn FnMut(&Tensor)) {
        self.0.for_each_tensor(visit);
        self.1.for_each_tensor(visit);
    }
}

/// A future in a value orders its own tensors, when it is waited for.
impl<T: HasTensors> HasTensors for Future<T> {}

macro_rules! without_tensors {
    ($($type:ty),*) => { $(impl HasTensors for $type {})* };
}

without_tensors!((), bool, u8, u32, u64, usize, i32, i64, f32, f64, String, &'static str);

type Callback<T> = Box<dyn FnOnce(&Future<T>) + Send>;

/// A value or an error that comes later. A clone is the same future.
///
/// ```
/// # use tensorferry_core::Future;
/// let question = Future::<u32>::new();
/// let answer = question.then(|it| Ok(it.value()? + 1));
/// question.set_result(41)?;
/// assert_eq!(*answer.wait()?, 42);
/// # Ok::<(), tensorferry_core::Error>(())
/// ```
pub struct Future<T: HasTensors>(Arc<Shared<T>>);

struct Shared<T: HasTensors> {
    devices: Vec<Device>,
    completion: Completion<(Result<T>, Readiness), Callback<T>>,
}

impl<T: HasTensors> Future<T> {
    /// A future whose value may use any devices.
    pub fn new() -> Self {
        Self::on(Vec::new())
    }

    /// A future whose value may use only these devices, which are of one type, and the host.
    pub fn with_devices(devices: &[Device]) -> Result<Self> {
        check_devices(devices).map(Self::on)
    }

    fn on(devices: Vec<Device>) -> Self {
        Self(Arc::new(Shared { devices, completion: Completion::default() }))
    }

    /// Completes it, at the place that each device's current stream has reached, and runs its
    /// callbacks. A tensor on a device that was not allowed completes it with an error instead.
    /// Only completing it a second time fails.
    pub fn set_result(&self, value: T) -> Result<()> {
        let mut tensors = Vec::new();
        value.for_each_tensor(&mut |tensor| tensors.push(tensor.clone()));
        match Readiness::capture(&self.0.devices, &tensors, &[]) {
            Ok(readiness) => self.complete(Ok(value), readiness),
            Err(error) => self.set_error(error),
        }
    }

    /// Completes it with an error, and runs its callbacks.
    pub fn set_error(&self, error: Error) -> Result<()> {
        self.complete(Err(error), Readiness::default())
    }

    fn complete(&self, outcome: Result<T>, readiness: Readiness) -> Result<()> {
        let callbacks = self.0.completion.complete((outcome, readiness))?;
        if !callbacks.is_empty() {
            let this = self.clone();
            run_flat(move || callbacks.into_iter().for_each(|callback| this.call(callback)));
        }
        Ok(())
    }

    /// The panic hook reports a callback that panics; the later ones still run.
    fn call(&self, callback: Callback<T>) {
        let _ = catch_unwind(AssertUnwindSafe(|| callback(self)));
    }

    fn subscribe(&self, callback: impl FnOnce(&Self) + Send + 'static) {
        if let Some(callback) = self.0.completion.subscribe(Box::new(callback)) {
            self.call(callback);
        }
    }

    /// Whether the host has its value or error.
    pub fn done(&self) -> bool {
        self.0.completion.get().is_some()
    }

    /// The value of a future that is done. It orders no stream.
    pub fn value(&self) -> Result<&T> {
        self.0.completion.finished()?.0.as_ref().map_err(Error::clone)
    }

    /// Blocks until it is done, then makes the caller's current streams wait for its tensors and
    /// records those on them.
    pub fn wait(&self) -> Result<&T> {
        self.wait_for(Wait::FOREVER)
    }

    /// Like [`Self::wait`], but fails with [`Error::Timeout`] after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<&T> {
        self.wait_for(Wait::at_most(timeout))
    }

    fn wait_for(&self, wait: Wait) -> Result<&T> {
        self.0.completion.wait(wait)?.1.order(&[])?;
        self.value()
    }

    /// Calls `callback` when it is done, after those added earlier, on the thread that completes
    /// it; or now, if it is done. Fresh streams that wait for its tensors are current meanwhile.
    ///
    /// If a device has failed, the streams cannot be set up, and `wait` in the callback says so.
    pub fn add_done_callback(&self, callback: impl FnOnce(&Self) + Send + 'static) {
        self.subscribe(|this| {
            let _streams = this.fresh_streams();
            callback(this);
        });
    }

    fn fresh_streams(&self) -> Result<impl Sized> {
        self.0.completion.finished()?.1.enter(&self.0.devices)
    }

    /// A future, for the same devices, of what `callback` returns. That runs as in
    /// [`add_done_callback`](Self::add_done_callback), after an error too.
    pub fn then<U: HasTensors>(
        &self,
        callback: impl FnOnce(&Self) -> Result<U> + Send + 'static,
    ) -> Future<U> {
        let child = Future::on(self.0.devices.clone());
        let promise = child.clone();
        self.subscribe(move |this| {
            let streams = this.fresh_streams();
            let outcome = streams.as_ref().map_err(Error::clone).and_then(|_| {
                catch_unwind(AssertUnwindSafe(|| callback(this)))
                    .unwrap_or_else(|panic| Err(Error::from_panic("a callback", &*panic)))
            });
            // Its holder may have completed it first.
            let _ = match outcome {
                Ok(value) => promise.set_result(value),
                Err(error) => promise.set_error(error),
            };
        });
        child
    }
}

/// Waits for every future, as [`Future::wait`] does, and only then reports the first error.
pub fn wait_all<T: HasTensors>(futures: &[Future<T>]) -> Result<Vec<&T>> {
    let outcomes: Vec<_> = futures.iter().map(Future::wait).collect();
    outcomes.into_iter().collect()
}

/// A future that is done when all of these are, with errors or not. Its value is those futures.
pub fn collect_all<T: HasTensors>(futures: &[Future<T>]) -> Future<Vec<Future<T>>> {
    let (all, count) = (Future::new(), futures.len());
    if count == 0 {
        let _ = all.set_result(Vec::new());
    }
    // Only those that are done: one that is not would own itself, and leak if it never were.
    let finished = Arc::new(Mutex::new(BTreeMap::new()));
    for (place, future) in futures.iter().enumerate() {
        let (all, finished) = (all.clone(), finished.clone());
        future.subscribe(move |future| {
            let mut finished = locked(&finished);
            finished.insert(place, future.clone());
            if finished.len() == count {
                let futures = mem::take(&mut *finished).into_values().collect();
                drop(finished);
                let _ = all.set_result(futures);
            }
        });
    }
    all
}

/// Awaiting a future is [`Future::wait`] without blocking the thread.
impl<T: HasTensors + Clone> IntoFuture for Future<T> {
    type Output = Result<T>;
    type IntoFuture = Awaiting<T>;

    fn into_future(self) -> Awaiting<T> {
        let waker = Arc::new(Mutex::new(Waker::noop().clone()));
        let theirs = waker.clone();
        self.subscribe(move |_| {
            let waker = locked(&theirs).clone();
            waker.wake();
        });
        Awaiting { future: self, waker }
    }
}

/// A [`Future`] that is being awaited.
pub struct Awaiting<T: HasTensors> {
    future: Future<T>,
    waker: Arc<Mutex<Waker>>,
}

impl<T: HasTensors + Clone> std::future::Future for Awaiting<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        locked(&self.waker).clone_from(context.waker());
        if self.future.done() { Poll::Ready(self.future.wait().cloned()) } else { Poll::Pending }
    }
}

impl<T: HasTensors> Clone for Future<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: HasTensors> Default for Future<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: HasTensors> fmt::Debug for Future<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Future(done={})", self.done())
    }
}
