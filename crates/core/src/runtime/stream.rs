//! Streams, which run work on one device in order.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, mpsc};

use crate::{Abilities, Backend, Device, Error, Event, RawStream, Result};

/// Work on one stream runs in order, and perhaps later than the call that gave it. On a device
/// without streams, such as the host, it runs during that call. A clone is the same stream.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    raw: RawStream,
    owner: Option<Arc<dyn Any + Send + Sync>>,
}

struct Created(Device, RawStream);

impl Drop for Created {
    fn drop(&mut self) {
        if let Ok(driver) = self.0.driver() {
            // SAFETY: the last handle to the stream is gone.
            unsafe { driver.destroy_stream(self.0.index(), self.1) }
        }
    }
}

struct PerThread;

/// Streams that are handed out in turn and never destroyed.
#[derive(Default)]
pub(crate) struct StreamPool {
    streams: [OnceLock<Stream>; 16],
    next: AtomicUsize,
}

impl StreamPool {
    pub fn made(&self) -> impl Iterator<Item = &Stream> {
        self.streams.iter().filter_map(OnceLock::get)
    }
}

impl Device {
    /// The stream that is current until another is made so.
    pub fn default_stream(self) -> Stream {
        Stream { device: self, raw: 0, owner: None }
    }

    pub(crate) fn pool_stream(self) -> Result<Stream> {
        let pool = &self.0.pool;
        let place = &pool.streams[pool.next.fetch_add(1, Relaxed) % pool.streams.len()];
        if let Some(stream) = place.get() {
            return Ok(stream.clone());
        }
        let stream = Stream::new(self)?;
        Ok(place.get_or_init(|| stream.clone()).clone())
    }
}

impl Stream {
    /// A new stream. When its last handle goes, its pending work still runs.
    pub fn new(device: Device) -> Result<Self> {
        static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);
        let driver = device.driver()?;
        if !device.can(Abilities::STREAMS) {
            return Ok(Self { device, raw: NEXT_HANDLE.fetch_add(1, Relaxed), owner: None });
        }
        let raw = driver.create_stream(device.index())?;
        Ok(Self { device, raw, owner: Some(Arc::new(Created(device, raw))) })
    }

    /// Wraps a stream that somebody else made.
    ///
    /// # Safety
    /// `raw` is a stream of `device` until `owner` is dropped.
    pub unsafe fn from_raw(device: Device, raw: RawStream, owner: impl Any + Send + Sync) -> Self {
        Self { device, raw, owner: (raw != 0).then(|| Arc::new(owner) as _) }
    }

    /// Wraps a handle that stands for another stream on each thread.
    ///
    /// # Safety
    /// `raw` is a stream of `device` on every thread, for good.
    #[doc(hidden)]
    pub unsafe fn per_thread(device: Device, raw: RawStream) -> Self {
        Self { device, raw, owner: Some(Arc::new(PerThread)) }
    }

    pub(crate) fn is_per_thread(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.is::<PerThread>())
    }

    /// The device that runs the work.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The handle that the vendor's own runtime uses.
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    /// Whether this handle keeps no other library's object alive.
    pub(crate) fn is_ours(&self) -> bool {
        self.owner.as_ref().is_none_or(|owner| owner.is::<Created>())
    }

    /// The backend, unless the device does all its work at once.
    fn driver(&self) -> Result<Option<&'static dyn Backend>> {
        Ok(Some(self.device.driver()?).filter(|_| self.device.can(Abilities::STREAMS)))
    }

    /// Whether all its work has finished.
    pub fn query(&self) -> Result<bool> {
        let Some(driver) = self.driver()? else { return Ok(true) };
        // SAFETY: this handle keeps the stream.
        let is_done = unsafe { driver.query_stream(self.device.index(), self.raw) }?;
        self.device.unless_tainted(is_done)
    }

    pub(crate) fn is_capturing(&self) -> bool {
        // SAFETY: this handle keeps the stream.
        let ask = |it: &dyn Backend| unsafe { it.is_capturing(self.device.index(), self.raw) };
        self.device.driver().is_ok_and(ask)
    }

    /// Whether it is known to have no work. Asking ruins a graph that the stream is capturing, and
    /// another thread may begin one at any moment, so only a stream that cannot capture is asked.
    pub(crate) fn is_surely_idle(&self) -> bool {
        let may_ask = !self.device.has_graphs() || self.raw == 0 && !self.is_capturing();
        may_ask && self.query().is_ok_and(|done| done)
    }

    /// Blocks until the work that it has now is finished.
    pub fn synchronize(&self) -> Result<()> {
        let Some(driver) = self.driver()? else { return Ok(()) };
        // SAFETY: this handle keeps the stream.
        unsafe { driver.synchronize_stream(self.device.index(), self.raw) }?;
        self.device.check_untainted()
    }

    /// A new event that stands for the work that it has now.
    pub fn record_event(&self) -> Result<Event> {
        let event = Event::new(self.device)?;
        event.record(self).map(|()| event)
    }

    /// Holds its later work back until the event's is finished. If the backend cannot do that for
    /// the event's device, the caller blocks instead.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        match (self.driver()?, event.recorded()) {
            // SAFETY: the handles keep both, and the backend can reach the event's device.
            (Some(driver), Some(raw)) if self.reaches(event.device()) => unsafe {
                driver.wait_event(self.device.index(), self.raw, raw)
            },
            _ => event.synchronize(),
        }
    }

    /// Holds its later work back until the work that `other` has now is finished. If that
    /// fails, so does every later `synchronize` of this device.
    pub fn wait_stream(&self, other: &Self) -> Result<()> {
        if self == other || other.query()? {
            other.device.check_untainted()
        } else if !self.device.can(Abilities::STREAMS) {
            other.synchronize()
        } else if self.reaches(other.device) {
            self.wait_event(&other.record_event()?)
        } else {
            self.wait_in_callback(other)
        }
    }

    pub(crate) fn reaches(&self, other: Device) -> bool {
        let is_peer = other.device_type() == self.device.device_type();
        other == self.device || is_peer && other.can(Abilities::PEER_ACCESS)
    }

    fn wait_in_callback(&self, other: &Self) -> Result<()> {
        struct Gate(&'static AtomicUsize);
        impl Drop for Gate {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        let gate = Gate(&self.device.device_type().0.gates);
        gate.0.fetch_add(1, SeqCst);
        // A driver may run all its callbacks on one thread, so two backends that each waited for
        // the other in a callback would never end. One may wait only for one that waits for none.
        if other.device.device_type().0.gates.load(SeqCst) != 0 {
            drop(gate);
            return other.synchronize();
        }
        let ((open, opened), device, awaited) = (mpsc::channel(), self.device, other.device);
        other.launch_callback(move |outcome| drop(open.send(outcome)))?;
        self.launch_callback(move |_| {
            // A callback cannot stop its stream, which goes on to read bytes that never came.
            if let Ok(Err(error)) = opened.recv() {
                let text = format!("{device} waited for work of {awaited} that failed: {error}");
                device.0.taint.get_or_init(|| Error::Device(text));
            }
            drop(gate);
        })
    }

    /// Calls `callback` on some thread, after the stream's earlier work and before its later work,
    /// and tells it whether that finished. It must not use the device, or drop what does.
    pub fn launch_callback(
        &self,
        callback: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        let device = self.device;
        let contained = move |outcome: Result<()>| {
            let outcome = outcome.and_then(|()| device.check_untainted());
            // The panic hook reports it. It must not unwind into a driver.
            drop(catch_unwind(AssertUnwindSafe(|| callback(outcome))));
        };
        let Some(driver) = self.driver()? else {
            contained(Ok(()));
            return Ok(());
        };
        // SAFETY: this handle keeps the stream.
        unsafe { driver.launch_callback(self.device.index(), self.raw, Box::new(contained)) }
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        (self.device, self.raw) == (other.device, other.raw)
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.device, self.raw).hash(state);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream(device={}, raw={:#x})", self.device, self.raw)
    }
}
