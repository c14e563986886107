//! Streams, events and callbacks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::thread;
use std::time::Duration;

use tensorferry_core::Error;
use tensorferry_core::process::locked;
use tensorferry_sim::lane::{Lane, Mark};

use crate::calls::{
    ILLEGAL_ADDRESS, IN_CALLBACK, INVALID_HANDLE, INVALID_VALUE, NOT_READY, NOT_SUPPORTED, Outcome,
    exports, give, require, undefined,
};
use crate::contexts::{current, device_of};
use crate::devices::Device;
use crate::{captures, pins};

const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
const NON_BLOCKING: u32 = 1;
const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;

struct Stream {
    lane: Lane,
    /// One that was destroyed stays until its work is done.
    lives: bool,
}

#[derive(Clone)]
struct Event {
    device: u32,
    has_timing: bool,
    mark: Option<Mark>,
    /// The capture in which it was last recorded.
    capture: Option<usize>,
}

/// By device and handle.
static STREAMS: Mutex<BTreeMap<(u32, usize), Stream>> = Mutex::new(BTreeMap::new());
static EVENTS: Mutex<BTreeMap<usize, Event>> = Mutex::new(BTreeMap::new());

/// Like a pointer, it does not fit in 32 bits. It is never reused.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5500_0000_0000);
    NEXT.fetch_add(16, SeqCst)
}

fn new_stream(device: &Device) -> Stream {
    Stream { lane: Lane::new(device.failure.clone()), lives: true }
}

/// A stream of the current context.
pub fn lane(handle: usize) -> Outcome<Lane> {
    thread_local!(static THIS_THREADS: usize = new_handle());
    let device = current()?;
    let mut streams = locked(&STREAMS);
    if handle <= PER_THREAD {
        let key = if handle == PER_THREAD { THIS_THREADS.with(|it| *it) } else { LEGACY };
        let stream = streams.entry((device.ordinal, key)).or_insert_with(|| new_stream(device));
        return Ok(stream.lane.clone());
    }
    match streams.iter().find(|(key, stream)| key.1 == handle && stream.lives) {
        Some((key, stream)) if key.0 == device.ordinal => Ok(stream.lane.clone()),
        Some(_) => Err(INVALID_HANDLE),
        None => undefined(format!("{handle:#x} is not a stream, or was destroyed")),
    }
}

fn event(handle: usize) -> Outcome<Event> {
    current()?;
    let event = locked(&EVENTS).get(&handle).cloned();
    Ok(event.unwrap_or_else(|| undefined(format!("{handle:#x} is not an event, or was destroyed"))))
}

pub fn wait(mark: &Mark) -> Outcome {
    mark.wait().map_err(|_| ILLEGAL_ADDRESS)
}

/// The place after the work of each stream that is busy.
fn marks(device: &Device) -> Vec<Mark> {
    (locked(&STREAMS).iter())
        .filter(|(key, it)| key.0 == device.ordinal && !it.lane.is_idle().unwrap_or(false))
        .map(|(_, it)| it.lane.mark())
        .collect()
}

/// Waits for all the work that a device has now.
pub fn drain(device: &Device) -> Outcome {
    marks(device).iter().try_for_each(wait)
}

exports!(
    fn cuStreamCreate(handle: &mut usize, flags: u32) {
        let device = current()?;
        // How other streams wait for the legacy one is not modelled.
        require(flags == NON_BLOCKING, NOT_SUPPORTED)?;
        let mut streams = locked(&STREAMS);
        streams.retain(|_, it| it.lives || it.lane.is_idle().is_ok_and(|idle| !idle));
        *handle = new_handle();
        streams.insert((device.ordinal, *handle), new_stream(device));
        Ok(())
    }

    fn cuStreamDestroy_v2(handle: usize) {
        require(handle > PER_THREAD, INVALID_HANDLE)?;
        lane(handle)?;
        locked(&STREAMS).entry((current()?.ordinal, handle)).and_modify(|it| it.lives = false);
        Ok(())
    }

    fn cuStreamQuery(stream: usize) {
        captures::check_none_on(Some(stream))?;
        require(lane(stream)?.is_idle().map_err(|_| ILLEGAL_ADDRESS)?, NOT_READY)
    }

    fn cuStreamSynchronize(stream: usize) {
        captures::check_none_on(Some(stream))?;
        wait(&lane(stream)?.mark())
    }

    fn cuStreamWaitEvent(stream: usize, handle: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        let lane = lane(stream)?;
        if let Some(mark) = event(handle)?.mark {
            lane.run(move || mark.wait());
        }
        Ok(())
    }

    fn cuStreamWaitValue32_v2(stream: usize, address: usize, least: u32, flags: u32) {
        let lane = lane(stream)?;
        require(flags == 0 && pins::is_pinned(address, 4)?, INVALID_VALUE)?;
        lane.run(move || {
            // SAFETY: the word is pinned, and unpinning waits for this stream.
            let word = unsafe { AtomicU32::from_ptr(address as *mut u32) };
            while (word.load(SeqCst).wrapping_sub(least) as i32) < 0 {
                thread::sleep(Duration::from_micros(200));
            }
            Ok(())
        });
        Ok(())
    }

    fn cuStreamAddCallback(
        stream: usize,
        callback: extern "C" fn(usize, i32, usize),
        data: usize,
        flags: u32,
    ) {
        require(flags == 0, INVALID_VALUE)?;
        let device = current()?;
        lane(stream)?.call(move |so_far| {
            let _turn = locked(&device.callback_turn);
            IN_CALLBACK.set(true);
            callback(stream, so_far.map_or(ILLEGAL_ADDRESS, |()| 0), data);
            IN_CALLBACK.set(false);
        });
        Ok(())
    }

    fn cuEventCreate(handle: &mut usize, flags: u32) {
        let device = current()?.ordinal;
        require(flags & !(BLOCKING_SYNC | DISABLE_TIMING) == 0, NOT_SUPPORTED)?;
        *handle = new_handle();
        let has_timing = flags & DISABLE_TIMING == 0;
        locked(&EVENTS).insert(*handle, Event { device, has_timing, mark: None, capture: None });
        Ok(())
    }

    fn cuEventDestroy_v2(handle: usize) {
        event(handle)?;
        locked(&EVENTS).remove(&handle);
        Ok(())
    }

    fn cuEventRecord(handle: usize, stream: usize) {
        let event = event(handle)?;
        require(event.device == current()?.ordinal, INVALID_HANDLE)?;
        let mark = Some(lane(stream)?.mark());
        locked(&EVENTS).insert(handle, Event { mark, capture: captures::of(stream)?, ..event });
        Ok(())
    }

    fn cuCtxRecordEvent(context: usize, handle: usize) {
        let (device, event) = (device_of(context)?, event(handle)?);
        require(event.device == device.ordinal, INVALID_HANDLE)?;
        captures::check_none_on(None)?;
        let marks = marks(device);
        let mark = (!marks.is_empty()).then(|| {
            let after_all = Lane::new(device.failure.clone());
            after_all.run(move || marks.iter().try_for_each(Mark::wait));
            after_all.mark()
        });
        locked(&EVENTS).insert(handle, Event { mark, capture: None, ..event });
        Ok(())
    }

    fn cuEventQuery(handle: usize) {
        event(handle)?.capture.map_or(Ok(()), captures::refuse_event)?;
        let Some(mark) = event(handle)?.mark else { return Ok(()) };
        require(mark.reached().map_err(|_| ILLEGAL_ADDRESS)?.is_some(), NOT_READY)
    }

    fn cuEventSynchronize(handle: usize) {
        event(handle)?.capture.map_or(Ok(()), captures::refuse_event)?;
        event(handle)?.mark.as_ref().map_or(Ok(()), wait)
    }

    fn cuEventElapsedTime(milliseconds: &mut f32, start: usize, end: usize) {
        let time = |handle| {
            let Event { has_timing, mark, .. } = event(handle)?;
            let mark = mark.filter(|_| has_timing).ok_or(INVALID_HANDLE)?;
            mark.reached().map_err(|_| ILLEGAL_ADDRESS)?.ok_or(NOT_READY)
        };
        let (start, end) = (time(start)?, time(end)?);
        give(milliseconds, ((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }

    // A kernel that goes wrong.
    fn fake_cuda_fault(stream: usize) {
        lane(stream)?.run(|| Err(Error::Device("a kernel went wrong".into())));
        Ok(())
    }
);
