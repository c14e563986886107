//! Letting other processes into a named arena.
//!
//! Every member has the one listening socket, so the name is taken for exactly as long as a member
//! lives, stopped or not. Each has a thread that answers, and whichever is quickest hands over a
//! [`Ticket`].

use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io, mem, ptr, thread};

use rustix::io::Errno;
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use rustix::process::geteuid;
use tensorferry_core::process::locked;
use tensorferry_core::{Error, Result};

use crate::member::state::{Member, Members};
use crate::sys::descriptor::Descriptor;
use crate::sys::fd_passing;
use crate::{Arena, Ticket};

/// How soon the thread notices that the program has closed its descriptors.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// After a failure that leaves the caller waiting, such as having no descriptor to spare.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The thread that answers. Dropping this ends it, which must be prompt: a socket that is polled
/// keeps its name even when closed, and callers would wait there for nobody.
pub struct Acceptor {
    /// `None` in a forked child.
    thread: Option<libc::pthread_t>,
    /// A socket that is shut down to wake the thread.
    shutdown_socket: Descriptor,
}

/// What the thread has.
struct AcceptLoop {
    member: Weak<Member>,
    /// The door and the shutdown_socket. They are only polled, which harms no file that gets their numbers.
    watched: [RawFd; 2],
}

impl Member {
    /// Keeps the listening socket and answers it, unless it has one. The members are locked.
    pub fn listen_on(self: &Arc<Self>, listener: OwnedFd) -> Result<()> {
        self.region
            .listener
            .set(Descriptor::new(listener)?)
            .map_or(Ok(()), |()| self.start_acceptor())
    }

    /// For a forked child, which lacks its parent's threads.
    pub fn restart_acceptor(self: &Arc<Self>) {
        if let Some(mut parents) = locked(&self.resources).acceptor.take() {
            parents.thread = None;
        }
        if self.slot().is_some() {
            // Without the thread the child still keeps the name, and other members answer.
            let _ = self.start_acceptor();
        }
    }

    /// The listening socket, unless the program has closed it or the shutdown_socket. The members are locked.
    fn usable_listener(&self) -> Option<BorrowedFd<'_>> {
        locked(&self.resources).acceptor.as_ref()?.shutdown_socket.get().ok()?;
        self.region.listener.get()?.get().ok()
    }

    fn start_acceptor(self: &Arc<Self>) -> Result<()> {
        let Some(listener) = self.region.listener.get() else { return Ok(()) };
        let shutdown_socket =
            UnixDatagram::unbound().map_err(Error::os("create an arena's socket"))?;
        let shutdown_socket = Descriptor::new(shutdown_socket.into())?;
        let watched = [listener, &shutdown_socket].map(|it| it.unchecked().as_raw_fd());
        let thread = Some(AcceptLoop { member: Arc::downgrade(self), watched }.start()?);
        locked(&self.resources).acceptor = Some(Acceptor { thread, shutdown_socket });
        Ok(())
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        let Some(thread) = self.thread else { return };
        // Should this fail, the thread's watch still runs out.
        let _ = self
            .shutdown_socket
            .get()
            .map(|shutdown_socket| shutdown(shutdown_socket, Shutdown::Both));
        // SAFETY: the thread is this process's, and is joined or detached only here. It needs no
        // lock to end, now that its member is gone.
        unsafe {
            match libc::pthread_equal(thread, libc::pthread_self()) {
                0 => libc::pthread_join(thread, ptr::null_mut()),
                _ => libc::pthread_detach(thread),
            };
        }
    }
}

impl AcceptLoop {
    /// A forked child calls this before `fork` returns, where `std::thread` might wait for a lock
    /// that another of the parent's threads had.
    fn start(self) -> Result<libc::pthread_t> {
        extern "C" fn run(accept_loop: *mut c_void) -> *mut c_void {
            // SAFETY: the box was given up for this thread.
            unsafe { Box::from_raw(accept_loop.cast::<AcceptLoop>()) }.serve();
            ptr::null_mut()
        }
        let accept_loop = Box::into_raw(Box::new(self));
        // SAFETY: zeroes are valid for these plain types, and this thread's mask is put back. The
        // box goes to the new thread, or back to us if there is none.
        unsafe {
            let (mut all, mut before, mut thread) = (mem::zeroed(), mem::zeroed(), mem::zeroed());
            libc::sigfillset(&raw mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
            let status =
                libc::pthread_create(&raw mut thread, ptr::null(), run, accept_loop.cast());
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut());
            if status != 0 {
                drop(Box::from_raw(accept_loop));
                return Err(Error::os("start a thread")(io::Error::from_raw_os_error(status)));
            }
            Ok(thread)
        }
    }

    fn serve(self) {
        while self.member.strong_count() > 0 {
            if !poll_readable(self.watched, POLL_INTERVAL) {
                continue;
            }
            let Some(arena) = self.member.upgrade().map(|member| Arena { member }) else { return };
            // A `fork` waits for this guard, so no child keeps a caller's connection or ticket.
            let members = Members::lock();
            let listener = arena.member.usable_listener();
            let outcome = listener.map(|listener| {
                let client = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
                answer(&arena, client.as_fd());
                Ok(())
            });
            // In this order: the last handle calls drivers as it goes.
            drop((members, arena));
            match outcome {
                Some(Ok(()) | Err(Errno::AGAIN)) => {}
                Some(Err(_)) => thread::sleep(RETRY_INTERVAL),
                None => return,
            }
        }
    }
}

/// Every release answers with its layout version first. Then comes the ticket, if there is one.
pub fn answer(arena: &Arena, client: BorrowedFd<'_>) {
    if check_user(client).is_ok() {
        let layout = arena.member.region.header().preamble[1].get();
        // A caller that has left, or that gets nothing, is no harm: it asks again if it lives.
        let _ = match Ticket::new(arena) {
            Ok(ticket) => {
                fd_passing::send(client, &[layout, ticket.number().into()], &[ticket.fd()])
            }
            Err(_) => fd_passing::send(client, &[layout], &[]),
        };
    }
}

/// Says whose the other end of a connection is, unless it is known to be our own user's.
pub fn check_user(socket: BorrowedFd<'_>) -> Result<(), String> {
    let theirs = user_of(socket).map_err(|error| format!("a user who is unknown: {error}"))?;
    let ours = geteuid().as_raw();
    if theirs != ours {
        return Err(format!(
            "user {theirs}, and this process to user {ours}; run as that user, or choose another name"
        ));
    }
    if is_overflow_uid(theirs) {
        return Err(format!(
            "a user that cannot be told from others, since this user namespace shows all whom it \
             does not map as user {ours}; run with another id, as `unshare --map-root-user` does"
        ));
    }
    Ok(())
}

/// The kernel shows every user that our user namespace does not map under one id.
fn is_overflow_uid(user: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let mapped = || {
        let map = read("/proc/self/uid_map");
        map.lines().filter_map(|it| it.split_whitespace().nth(2)?.parse::<u64>().ok()).sum::<u64>()
    };
    user == read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
        && mapped() < u32::MAX.into()
}

fn user_of(socket: BorrowedFd<'_>) -> io::Result<u32> {
    // rustix's type cannot hold the pid of zero that a peer in another PID namespace has.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (socket, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the call writes at most `len` bytes.
    let status = unsafe {
        let value = (&raw mut peer).cast();
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &raw mut len)
    };
    if status == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}

/// Whether a socket has something to read, or its other end has gone, within `timeout`.
pub fn poll_readable<const N: usize>(sockets: [RawFd; N], timeout: Duration) -> bool {
    let mut wanted = sockets.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let milliseconds = timeout.as_micros().div_ceil(1000) as i32;
    // SAFETY: the call reads and writes `N` entries.
    unsafe { libc::poll(wanted.as_mut_ptr(), N as libc::nfds_t, milliseconds) > 0 }
}
