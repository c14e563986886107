//! Waiting for any of many queues, subscriptions and descriptors.
//!
//! A waiter marks each queue with the number of one of its arena's signals, and sleeps on that. A
//! thread can sleep on one signal or on descriptors, but not on both. For a mixture, a thread for
//! each arena passes its signal on to a descriptor.

use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{ptr, thread};

use tensorferry_core::process::with_signals_blocked;
use tensorferry_core::{Error, Result, Wait};

use super::{HalfPipe, Queue};
use crate::sys::{Futex, Signal, WAKE_ALL, Word32};

/// Something to wait for.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// A queue or a subscription, which is ready when `get` would not wait.
    Queue(&'a Queue),
    /// A pipe is ready when it has a message or is at its end. Its socket may be wrong after a kill.
    Pipe(HalfPipe<'a>),
    /// It is ready when it is readable or at its end.
    Descriptor(BorrowedFd<'a>),
}

/// A signal, and its epoch from before the sources were last looked at.
type Watched<'a> = (&'a Signal<Word32>, u32);

/// The indices of the sources that are ready, or none if time ran out first.
pub fn select(sources: &[Source], wait: Wait) -> Result<Vec<usize>> {
    let descriptor = |source: &Source| match source {
        Source::Descriptor(socket) | Source::Pipe(HalfPipe { socket, .. }) => {
            Some(socket.as_raw_fd())
        }
        Source::Queue(_) => None,
    };
    let descriptors: Vec<_> = sources.iter().filter_map(descriptor).collect();
    let mut sleeps = wait.idle_sleeps();
    loop {
        let (mut watched, mut ready, mut is_fenced) = (Vec::new(), Vec::new(), false);
        let mut readable = poll(&descriptors, Duration::ZERO)?.into_iter();
        for (index, source) in sources.iter().enumerate() {
            let is_ready = match source {
                Source::Descriptor(_) => readable.next() == Some(true),
                Source::Pipe(pipe) => pipe.is_ready(readable.next() == Some(true)),
                Source::Queue(queue) => {
                    watch(queue, &mut watched)?;
                    is_fenced |= queue.has_unread();
                    queue.is_ready(wait)?
                }
            };
            ready.extend(is_ready.then_some(index));
        }
        let timeout = if is_fenced { wait.next_sleep() } else { sleeps.next() };
        let (Some(timeout), true) = (timeout, ready.is_empty()) else { return Ok(ready) };
        wait.sleep(|| match (&watched[..], &descriptors[..]) {
            ([], _) => poll(&descriptors, timeout).map(drop),
            (&[(signal, seen)], []) => {
                signal.sleep(seen, timeout);
                Ok(())
            }
            _ => sleep_on_all(&watched, &descriptors, timeout),
        })??;
    }
}

/// Has the queue's next message notify a signal, which is then in `watched`.
fn watch<'a>(queue: &'a Queue, watched: &mut Vec<Watched<'a>>) -> Result<()> {
    let member = queue.member();
    member.ensure_janitor();
    let signals = &member.region.header().watch_signals;
    let number = member.id()?.slot().unwrap_or(0) % signals.len();
    let signal = &*signals[number];
    if !watched.iter().any(|&(known, _)| ptr::eq(known, signal)) {
        watched.push((signal, signal.epoch()));
    }
    queue.source().watchers.ensure_bit(number);
    Ok(())
}

fn sleep_on_all(watched: &[Watched], descriptors: &[RawFd], timeout: Duration) -> Result<()> {
    let failed = Error::os("wait for several kinds of channel");
    let (reader, writer) = io::pipe().map_err(&failed)?;
    let is_over = AtomicBool::new(false);
    let pass_on = |&(signal, seen): &Watched| {
        while !is_over.load(SeqCst) {
            if signal.epoch() != seen {
                return drop((&writer).write(&[0]));
            }
            signal.sleep(seen, timeout);
        }
    };
    thread::scope(|scope| {
        let spawn = |watched| thread::Builder::new().spawn_scoped(scope, move || pass_on(watched));
        let threads: Vec<_> = with_signals_blocked(|| watched.iter().map(spawn).collect());
        let outcome = match threads.iter().find_map(|thread| thread.as_ref().err()) {
            Some(error) => Err(failed(error.kind().into())),
            None => poll(&[descriptors, &[reader.as_raw_fd()]].concat(), timeout).map(drop),
        };
        is_over.store(true, SeqCst);
        for (thread, (signal, _)) in threads.iter().zip(watched) {
            // Moving the epoch would end other waiters' sleeps, and they would then end our next.
            while thread.as_ref().is_ok_and(|thread| !thread.is_finished()) {
                signal.epoch.wake(WAKE_ALL);
                thread::yield_now();
            }
        }
        outcome
    })
}

/// For each descriptor, whether it is ready. A signal ends the wait early.
fn poll(descriptors: &[RawFd], timeout: Duration) -> Result<Vec<bool>> {
    if descriptors.is_empty() && timeout.is_zero() {
        return Ok(Vec::new());
    }
    let entry = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    let mut entries: Vec<_> = descriptors.iter().map(entry).collect();
    let milliseconds = timeout.as_micros().div_ceil(1000) as i32;
    // SAFETY: the call reads and writes that many entries.
    let status = unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, milliseconds) };
    let error = io::Error::last_os_error();
    if status < 0 && error.kind() != io::ErrorKind::Interrupted {
        return Err(Error::os("wait for descriptors")(error));
    }
    match entries.iter().find(|entry| entry.revents & libc::POLLNVAL != 0) {
        Some(entry) => Err(Error::Invalid(format!("descriptor {} is not open", entry.fd))),
        None => Ok(entries.iter().map(|entry| entry.revents != 0).collect()),
    }
}
