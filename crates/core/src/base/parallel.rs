//! Spreading a large copy over the cores that are idle. One core cannot use all of the memory's
//! bandwidth.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, iter, thread};

use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::process::with_signals_blocked;

/// Starting a thread pays only if it has this much to copy.
const BYTES_PER_THREAD: usize = 2 << 20;

/// More than this many threads only wait for the memory.
const MAX_THREADS: usize = 8;

/// Threads take pieces in turn, so one that starts late or is slow holds up little.
const PIECES_PER_THREAD: usize = 4;

/// Calls `work` with ranges that together cover `0..count`, for a copy of `bytes` in all.
pub fn in_pieces(count: usize, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
    let wanted = (bytes / BYTES_PER_THREAD).min(MAX_THREADS).min(count);
    if wanted < 2 {
        return work(0..count);
    }
    let (mut done, mut idle) = (0, idle_cores());
    if idle == 0 {
        // Whoever woke this thread may be about to sleep.
        done = count.div_ceil(wanted * PIECES_PER_THREAD);
        work(0..done);
        idle = idle_cores();
    }
    let helpers = idle.min(wanted - 1);
    if helpers == 0 {
        return work(done..count);
    }
    let next = AtomicUsize::new(done);
    let piece = count.div_ceil((helpers + 1) * PIECES_PER_THREAD);
    let take_pieces = || {
        for start in
            iter::repeat_with(|| next.fetch_add(piece, Relaxed)).take_while(|&it| it < count)
        {
            work(start..count.min(start + piece));
        }
    };
    let core = sched_getcpu();
    let help = || {
        keep_off(core);
        take_pieces();
    };
    thread::scope(|scope| {
        // If a thread cannot be started, the others do its share.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, help).ok();
        let threads: Vec<_> = with_signals_blocked(|| (0..helpers).filter_map(spawn).collect());
        // A helper that was put on this core can leave it only once it runs.
        thread::yield_now();
        take_pieces();
        // The scope would not wait for them to exit, and the next call would find their cores busy.
        for thread in threads {
            thread.join().unwrap_or_else(|panic| resume_unwind(panic));
        }
    });
}

/// The kernel often puts a new thread on its parent's core, and leaves it there for longer than a
/// copy takes, although another core is idle.
fn keep_off(core: usize) {
    if let Ok(mut allowed) = sched_getaffinity(None) {
        allowed.unset(core);
        let _ = sched_setaffinity(None, &allowed);
    }
}

/// On a busy machine a helper would lose its core midway, and the copy would wait for it.
fn idle_cores() -> usize {
    let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let running = load.split([' ', '/']).nth(3).and_then(|count| count.parse().ok());
    // SAFETY: the call only reads a setting.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    match online.saturating_sub(running.unwrap_or(online)) {
        0 => 0,
        idle => idle.min(thread::available_parallelism().map_or(1, usize::from) - 1),
    }
}
