//! Dropping things once a device has finished with them, off the caller's thread.
//!
//! The thread polls events. A host callback would stall its stream, and may neither call the
//! driver nor take Python's lock, as deleters do.
//!
//! Waiting for a whole device ruins a graph that any thread is capturing on it, and so does asking
//! whether a capturing stream is idle. On a device that has graphs, this thread does neither. What
//! needs a wait for the whole device is *parked* until a call of the program's makes that wait.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use crate::process::{PerProcess, at_exit, is_background_thread, locked, spawn_quiet};
use crate::{Device, Error, Event, Result, Stream, Wait, registered};

const MIN_POLL_INTERVAL: Duration = Duration::from_micros(20);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Marking each of a library's streams takes long, so a stream of drops shares the marks.
const MARKING_INTERVAL: Duration = Duration::from_millis(4);

/// From this many on, what is parked is worth waiting for a device that is busy.
const MAX_PARKED: usize = 16;

static HAS_PARKED: AtomicBool = AtomicBool::new(false);

pub(crate) type Kept = Arc<dyn Any + Send + Sync>;

/// What a job waits for.
pub(crate) enum After {
    Marks(Vec<Mark>),
    /// The work that the streams of [`Device::set_library_streams`] have now.
    Library,
    /// All the work that the device has now.
    Everything,
}

/// The work that a stream has now. While it captures a graph, its place cannot be recorded, and
/// the work that it had before may still be running; so the mark is set when the capture has ended.
pub(crate) struct Mark {
    stream: Stream,
    event: Option<Event>,
    has_failed: bool,
}

impl Mark {
    pub fn new(stream: Stream) -> Self {
        let mut mark = Self { stream, event: None, has_failed: false };
        let _ = mark.record();
        mark
    }

    fn record(&mut self) -> Result<()> {
        if !self.stream.is_capturing() {
            // Recording harms no capture that has begun meanwhile, but asking about the event would.
            self.event = Some(self.stream.record_event()?).filter(|_| !self.stream.is_capturing());
        }
        Ok(())
    }

    fn has_passed(&mut self) -> bool {
        let recorded = if self.event.is_none() { self.record() } else { Ok(()) };
        match recorded.and_then(|()| self.event.as_ref().map_or(Ok(false), Event::query)) {
            Ok(has_passed) => has_passed,
            Err(Error::Interrupted) => false,
            // Once, the event may have fallen into a short capture. A second error is the device's,
            // which then does no more work.
            Err(_) => {
                self.event = None;
                mem::replace(&mut self.has_failed, true)
            }
        }
    }
}

struct Job {
    number: u64,
    after: After,
    _kept: Kept,
}

#[derive(Default)]
pub(crate) struct Deferred {
    state: Mutex<State>,
    arrived: Condvar,
    progressed: Condvar,
    library_streams: OnceLock<Vec<Stream>>,
}

#[derive(Default)]
struct State {
    arrivals: Vec<Job>,
    parked: Vec<Kept>,
    numbered: u64,
    /// Every job with a lower number is done.
    finished: u64,
    has_thread: bool,
    /// The thread is calling the driver, or dropping jobs.
    is_working: bool,
    /// It has jobs for the library's streams, and will come for more without being woken.
    is_collecting: bool,
    pauses: usize,
}

/// `exit` tears drivers down under any thread that is inside one, so these threads stop first.
#[derive(Default)]
struct Exit {
    has_begun: AtomicBool,
    busy_threads: AtomicUsize,
}

static EXIT: PerProcess<Exit> = PerProcess::new();

extern "C" fn stop_threads() {
    let (exit, wait) = (EXIT.get(), Wait::at_most(Duration::from_secs(1)));
    if !exit.has_begun.swap(true, SeqCst) {
        while exit.busy_threads.load(SeqCst) != 0 && wait.next_sleep().is_some() {
            thread::sleep(MIN_POLL_INTERVAL);
        }
    }
}

/// Lets go of what is parked, on each device where that is worth a wait: if much is, or if the
/// caller `is_idle` and the device seems to be.
#[inline]
pub fn release_parked(is_idle: bool, wait: Wait) {
    if !HAS_PARKED.load(Relaxed) {
        return;
    }
    let kinds = registered().filter(|kind| !kind.is_host() && kind.is_in_use());
    for device in kinds.flat_map(|kind| kind.devices().unwrap_or_default()) {
        let (parked, stream) = (device.count_parked(), device.default_stream());
        if parked >= MAX_PARKED || parked > 0 && is_idle && stream.is_surely_idle() {
            device.release_parked(wait);
        }
    }
}

impl Device {
    pub(crate) fn has_graphs(self) -> bool {
        self.driver().is_ok_and(|driver| driver.has_graphs())
    }

    /// Names every stream that a library can use on this device, once. They must last for good.
    #[doc(hidden)]
    pub fn set_library_streams(self, streams: Vec<Stream>) {
        let _ = self.0.deferred.get().library_streams.set(streams);
    }

    #[doc(hidden)]
    pub fn library_streams(self) -> Option<&'static [Stream]> {
        self.0.deferred.get().library_streams.get().map(Vec::as_slice)
    }

    pub(crate) fn keep_until(self, after: After, kept: Kept) {
        let deferred = self.0.deferred.get();
        let must_park = matches!(after, After::Everything) && self.has_graphs();
        let mut state = locked(&deferred.state);
        if must_park {
            HAS_PARKED.store(true, Relaxed);
            return state.parked.push(kept);
        }
        // Waking is a system call, and a dropped message may bring hundreds of jobs.
        let is_expected =
            matches!(after, After::Library) && (state.is_collecting || !state.arrivals.is_empty());
        let number = state.numbered;
        state.numbered += 1;
        state.arrivals.push(Job { number, after, _kept: kept });
        // With no thread to be had, the jobs wait for a later call to find one.
        if !state.has_thread && spawn_quiet(move || deferred.serve(self)).is_ok() {
            state.has_thread = true;
            at_exit(stop_threads);
        }
        if !is_expected {
            deferred.arrived.notify_one();
        }
    }

    /// Drops something that no stream uses on the device's own thread, since that may block.
    #[doc(hidden)]
    pub fn drop_in_background(self, kept: impl Any + Send + Sync) {
        if self.driver().is_ok() {
            self.keep_until(After::Marks(Vec::new()), Arc::new(kept));
        }
    }

    fn count_parked(self) -> usize {
        let state = locked(&self.0.deferred.get().state);
        if state.pauses == 0 && !is_background_thread() { state.parked.len() } else { 0 }
    }

    /// Waits for the whole device and lets go of what is parked, unless a capture can be seen.
    fn release_parked(self, wait: Wait) {
        let library = self.library_streams().unwrap_or_default().iter().cloned();
        let mut streams = library.chain([self.default_stream(), self.current_stream()]);
        if self.count_parked() > 0 && !streams.any(|stream| stream.is_capturing()) {
            let parked = mem::take(&mut locked(&self.0.deferred.get().state).parked);
            // A device that has failed does no more work, but one that is capturing goes on.
            match wait.run(|| self.synchronize().is_ok() || self.default_stream().query().is_err())
            {
                true => self.drop_in_background(parked),
                false => locked(&self.0.deferred.get().state).parked.extend(parked),
            }
        }
    }

    /// Stops all releases until [`Self::resume_releases`].
    #[doc(hidden)]
    pub fn pause_releases(self, wait: Wait) -> Result<()> {
        let deferred = self.0.deferred.get();
        locked(&deferred.state).pauses += 1;
        let paused = deferred.wait_while(|state| state.is_working, wait.with_timeout(None));
        paused.map(drop).inspect_err(|_| self.resume_releases())
    }

    #[doc(hidden)]
    pub fn resume_releases(self) {
        let deferred = self.0.deferred.get();
        let mut state = locked(&deferred.state);
        // A child that was forked during a pause starts with none.
        state.pauses = state.pauses.saturating_sub(1);
        deferred.arrived.notify_one();
    }

    #[doc(hidden)]
    pub fn releases_are_paused(self) -> bool {
        locked(&self.0.deferred.get().state).pauses != 0
    }

    /// Waits until what was dropped before now has been let go of. False if time ran out.
    /// During a pause there is nothing to wait for.
    #[doc(hidden)]
    pub fn settle(self, wait: Wait) -> Result<bool> {
        self.release_parked(wait);
        let deferred = self.0.deferred.get();
        let goal = locked(&deferred.state).numbered;
        deferred.wait_while(|state| state.finished < goal && state.pauses == 0, wait)
    }
}

impl Deferred {
    /// False if time ran out.
    fn wait_while(&self, holds: impl Fn(&mut State) -> bool + Sync, wait: Wait) -> Result<bool> {
        while holds(&mut locked(&self.state)) {
            let Some(timeout) = wait.next_sleep() else { return Ok(false) };
            wait.sleep(|| {
                drop(self.progressed.wait_timeout_while(locked(&self.state), timeout, &holds));
            })?;
        }
        Ok(true)
    }

    fn serve(&self, device: Device) {
        let (mut jobs, mut interval, mut next_marking) =
            (Vec::new(), MIN_POLL_INTERVAL, Instant::now());
        loop {
            let is_quiet = |state: &mut State| state.arrivals.is_empty();
            let timeout = if jobs.is_empty() { Duration::MAX } else { interval };
            drop(self.arrived.wait_timeout_while(locked(&self.state), timeout, is_quiet));
            let (arrivals, numbered) = {
                let state = self.arrived.wait_while(locked(&self.state), |it| it.pauses != 0);
                let mut state = state.unwrap_or_else(PoisonError::into_inner);
                state.is_working = true;
                (mem::take(&mut state.arrivals), state.numbered)
            };
            let is_urgent = arrivals.iter().any(|job| !matches!(job.after, After::Library));
            interval =
                if is_urgent { MIN_POLL_INTERVAL } else { MAX_POLL_INTERVAL.min(interval * 2) };
            jobs.extend(arrivals);
            let exit = EXIT.get();
            exit.busy_threads.fetch_add(1, SeqCst);
            if exit.has_begun.load(SeqCst) {
                exit.busy_threads.fetch_sub(1, SeqCst);
                return mem::forget(jobs);
            }
            if Instant::now() >= next_marking && self.mark_library_streams(device, &mut jobs) {
                (next_marking, interval) = (Instant::now() + MARKING_INTERVAL, MIN_POLL_INTERVAL);
            }
            drop_finished(device, &mut jobs);
            exit.busy_threads.fetch_sub(1, SeqCst);
            let mut state = locked(&self.state);
            state.finished = jobs.iter().map(|job| job.number).min().unwrap_or(numbered);
            state.is_working = false;
            state.is_collecting = jobs.iter().any(|job| matches!(job.after, After::Library));
            self.progressed.notify_all();
        }
    }

    /// Makes one job of all that wait for the library's streams. Returns whether there were any.
    fn mark_library_streams(&self, device: Device, jobs: &mut Vec<Job>) -> bool {
        let all: Vec<_> = jobs.extract_if(.., |job| matches!(job.after, After::Library)).collect();
        let Some(number) = all.iter().map(|job| job.number).min() else { return false };
        // Inside a future's callback, the library works on a stream of our own pool.
        let streams = self.library_streams.get().into_iter().flatten().chain(device.0.pool.made());
        let marks = streams.cloned().map(Mark::new);
        jobs.push(Job { number, after: After::Marks(marks.collect()), _kept: Arc::new(all) });
        true
    }
}

fn drop_finished(device: Device, jobs: &mut Vec<Job>) {
    // A device that has failed does no more work, so its error ends the wait too.
    let has_failed = |error| !matches!(error, Error::Interrupted);
    let is_idle = jobs.iter().any(|job| matches!(job.after, After::Everything))
        && device.synchronize().err().is_none_or(has_failed);
    let is_done = |job: &mut Job| match &mut job.after {
        After::Marks(marks) => {
            marks.retain_mut(|mark| !mark.has_passed());
            marks.is_empty()
        }
        After::Library => false,
        After::Everything => is_idle,
    };
    for job in jobs.extract_if(.., is_done) {
        let _ = catch_unwind(AssertUnwindSafe(|| drop(job)));
    }
}
