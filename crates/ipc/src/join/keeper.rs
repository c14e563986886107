//! Keeping a named arena for a while after its last member has gone.
//!
//! An arena is only descriptors, so some process must have them. That is the *keeper*: a small,
//! detached program that answers to the name, and ends by itself. It is started while a member
//! still lives, since a crash gives no notice.

use std::ffi::{OsString, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, io, mem};

use rustix::net::{SocketFlags, accept_with};
use tensorferry_core::{Error, Result, Wait};

use super::{RedeemedTicket, Ticket, answer_client};
use crate::heap::Label;
use crate::layout::{Kind, Role};
use crate::member::Member;
use crate::sys::{Futex, poll_readable, yield_to_other_members};

/// How long what was queued or stored waits for a second program, unless a time was given.
const DEFAULT_LINGER: Duration = Duration::from_secs(600);

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Makes a program the keeper. It has the number of the ticket that is its standard input.
const VARIABLE: &str = "TENSORFERRY_KEEPER";

static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Why an arena may outlive its members.
#[derive(Clone, Copy)]
pub enum Linger {
    Never,
    /// No program but its creator has read anything. One that only joins may be a second sender.
    UntilRead,
    /// It was given a time.
    Always,
}

fn linger(member: &Member) -> Linger {
    use Linger::*;
    let state = member.region.read_mostly().linger.get() as usize;
    [Never, UntilRead, Always].get(state).copied().unwrap_or(Never)
}

pub fn change_linger(member: &Member, from: Linger, to: Linger) {
    member.region.read_mostly().linger.replace(from as u32, to as u32);
}

pub fn set_linger(member: &Arc<Member>, time: Duration, wait: Wait) -> Result<()> {
    let read_mostly = member.region.read_mostly();
    read_mostly.linger_ms.set(time.as_millis().try_into().unwrap_or(u64::MAX));
    read_mostly.linger.set(if time.is_zero() { Linger::Never } else { Linger::Always } as u32);
    ensure_keeper(member, wait)
}

#[inline]
pub fn note_read(member: &Member) {
    if member.joined_by_name.load(Relaxed) && matches!(linger(member), Linger::UntilRead) {
        change_linger(member, Linger::UntilRead, Linger::Never);
    }
}

/// Called before anything is queued or stored.
#[inline]
pub fn ensure_keeper(member: &Arc<Member>, wait: Wait) -> Result<()> {
    let has_keeper = member.region.read_mostly().keeper.get() != 0;
    if has_keeper || matches!(linger(member), Linger::Never) {
        return Ok(());
    }
    wait.run(|| start_keeper(member))
}

/// How long the arena is to outlive its members, as things stand.
fn time_to_linger(member: &Member, has_members: bool) -> Result<Option<Duration>> {
    let given = Duration::from_millis(member.region.read_mostly().linger_ms.get());
    Ok(match linger(member) {
        Linger::Never => None,
        Linger::Always => Some(given),
        _ => (has_members || has_contents(member)?).then_some(DEFAULT_LINGER),
    })
}

/// Whether a later program could find a version or a message.
fn has_contents(member: &Member) -> Result<bool> {
    let guard = member.lock(Wait::FOREVER)?;
    guard.reap()?;
    for entry in member.region.listed() {
        if Label::of(entry?)?.key.space.has_data() {
            return Ok(true);
        }
    }
    let mut queues = member.region.blocks().filter(|block| block.kind() == Kind::Queue);
    Ok(queues.any(|queue| queue.queue_state().is_ok_and(|it| it.head.get() != 0)))
}

/// For a shared library, which cannot be run: a command line that calls [`run_keeper`].
pub fn set_keeper_command(command: Vec<OsString>) {
    let _ = COMMAND.set(command);
}

#[cold]
fn start_keeper(member: &Arc<Member>) -> Result<()> {
    let failed = |reason: &dyn std::fmt::Display| {
        Error::Arena(format!(
            "cannot start the process that keeps a named arena for its readers: {reason}; open \
             the arena with a linger of 0 to do without"
        ))
    };
    let mut command = match COMMAND.get().and_then(|it| it.split_first()) {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            command
        }
        None if is_in_the_executable() => Command::new("/proc/self/exe"),
        None => return Err(failed(&"tensorferry is in a shared library")),
    };
    let ticket = Ticket::issue(member)?;
    let input = ticket.fd().try_clone_to_owned().map_err(|error| failed(&error))?;
    command.env(VARIABLE, ticket.number().to_string()).current_dir("/");
    command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null());
    // The keeper closes its output once it has joined.
    let mut child = command.spawn().map_err(|error| failed(&error))?;
    let _ = child.stdout.take().map(|mut output| io::copy(&mut output, &mut io::sink()));
    let _ = child.wait();
    let has_keeper = member.region.read_mostly().keeper.get() != 0;
    match has_keeper || matches!(linger(member), Linger::Never) {
        true => Ok(()),
        false => Err(failed(&format_args!("{:?} ended at once", command.get_program()))),
    }
}

/// A Rust program is its own keeper: this runs before its `main`.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn run() {
        if env::var_os(VARIABLE).is_some() && is_in_the_executable() {
            run_keeper();
        }
    }
    run
};

fn is_in_the_executable() -> bool {
    let base_of = |address: *const c_void| {
        // SAFETY: zeroes are a valid `Dl_info`, and the call only writes that.
        unsafe {
            let mut found: libc::Dl_info = mem::zeroed();
            libc::dladdr(address, &raw mut found);
            found.dli_fbase
        }
    };
    // SAFETY: the call only reads what the kernel left for the program.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) } as *const c_void;
    base_of((&raw const BEFORE_MAIN).cast()) == base_of(entry)
}

/// The keeper's `main`. The process has one thread, and was started by `start_keeper`.
pub fn run_keeper() -> ! {
    // SAFETY: with one thread, forking is safe. Nothing uses what the starter let us inherit.
    unsafe {
        let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let open: Vec<i32> = open.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
        for descriptor in open.into_iter().filter(|&it| it > 2) {
            libc::close(descriptor);
        }
        // No child of the starter's, and out of reach of its terminal's signals.
        if libc::fork() == 0 {
            libc::setsid();
            libc::prctl(libc::PR_SET_NAME, c"tensorferry".as_ptr());
            let _ = keep(OwnedFd::from_raw_fd(0));
        }
        libc::_exit(0)
    }
}

fn keep(ticket: OwnedFd) -> Result<()> {
    let number = env::var(VARIABLE).ok().and_then(|it| it.parse().ok()).unwrap_or(0);
    let member = &RedeemedTicket::redeem(ticket, number, None)?.member.clone();
    let header = member.region.header();
    let (id, table) = (member.id()?, member.region.members());
    // Two members may each have started one.
    let (Some(slot), Some(listener), true) =
        (id.slot(), member.listener.get(), header.read_mostly.keeper.replace(0, id.0))
    else {
        return Ok(());
    };
    header.slots[slot].role.atomically(|role| role.store(Role::Keeper as u32, SeqCst));
    // SAFETY: it tells the starter that we have joined, and leaves the number taken.
    unsafe { libc::dup2(2, 1) };
    let (listener, mut last_seen) = (listener.socket.get()?, Instant::now());
    loop {
        let has_client = poll_readable([listener.as_raw_fd()], CHECK_INTERVAL);
        let has_members = table.has_living_besides(slot);
        if has_members {
            last_seen = Instant::now();
        }
        // Before any answer: whoever connects too late must find the name free.
        if time_to_linger(member, has_members)?.is_none_or(|time| last_seen.elapsed() > time) {
            header.read_mostly.keeper.replace(id.0, 0);
            // A member may have asked for a keeper, and found us, since we looked.
            let is_wanted = has_members && time_to_linger(member, true)?.is_some();
            if !is_wanted || !header.read_mostly.keeper.replace(0, id.0) {
                return Ok(());
            }
        }
        if has_client && let Ok(client) = accept_with(listener, SocketFlags::NONBLOCK) {
            if answer_client(member, client) {
                last_seen = Instant::now();
            } else {
                yield_to_other_members(listener.as_raw_fd());
            }
        } else if !has_members {
            let _ = member.clean_up(Wait::at_most(Duration::ZERO));
        }
    }
}
