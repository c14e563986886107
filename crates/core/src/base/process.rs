//! State and threads that are safe in a program that forks and takes signals.

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{io, mem, ptr, thread};

use rustix::io::{FdFlags, fcntl_setfd};

/// Locks a mutex that guards nothing which a panic could leave half done.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Leaves a descriptor open in the program that `command` starts, and puts its number in that
/// program's environment as `variable`.
pub fn pass_descriptor(command: &mut Command, variable: &str, fd: OwnedFd) {
    command.env(variable, fd.as_raw_fd().to_string());
    // SAFETY: `fcntl` may be called after a fork.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(&fd, FdFlags::empty())?)) };
}

/// A number that changes in a forked child, so it differs from any ancestor's. It is never zero.
#[inline]
pub fn generation() -> u32 {
    static GENERATION: AtomicU32 = AtomicU32::new(1);
    static COUNTING: Once = Once::new();
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler is a plain function that stays loaded.
    COUNTING.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
    });
    GENERATION.load(Relaxed)
}

/// A value that a forked child gets anew. The parent's may be locked by a thread that the child
/// does not have, so it is left as it is. Values are never freed: keep this in a static.
pub struct PerProcess<T: 'static>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    /// Holds nothing until it is asked.
    #[expect(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&self) -> &'static T {
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: the pointer is null or came from a box that is never freed.
            match unsafe { known.as_ref() } {
                Some((made_in, value)) if *made_in == generation() => return value,
                _ => {}
            }
            // The loser of a race leaks one empty value.
            let fresh = Box::into_raw(Box::new((generation(), T::default())));
            let _ = self.0.compare_exchange(known, fresh, AcqRel, Acquire);
        }
    }
}

thread_local! {
    /// The generation in which it was marked. In a child that it forks, it is the main thread.
    static IS_BACKGROUND_IN: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Notes that the calling thread is ours, so that the program does not choose when it runs.
pub fn mark_background_thread() {
    IS_BACKGROUND_IN.set(Some(generation()));
}

pub(crate) fn is_background_thread() -> bool {
    IS_BACKGROUND_IN.get() == Some(generation())
}

/// Runs `spawn` with signals blocked. A thread that it starts then takes none but its own faults, so
/// that they go on interrupting the program's threads.
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are a valid signal set, and this thread's mask is put back as it was.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&raw mut all);
        // A fault that is blocked kills the process, and skips its handler.
        libc::sigdelset(&raw mut all, libc::SIGBUS);
        libc::sigdelset(&raw mut all, libc::SIGSEGV);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let outcome = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
        outcome
    }
}

/// Starts a background thread that takes no signals but its own faults.
pub fn spawn_quiet(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let run = || {
        mark_background_thread();
        work();
    };
    with_signals_blocked(|| thread::Builder::new().name("tensorferry".into()).spawn(run)).map(drop)
}

/// Has `exit` call `handler`. Handlers run last first, so a started driver's own comes after it.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function that stays loaded.
    unsafe { libc::atexit(handler) };
}
