//! The socket at which other processes join a named arena, and the thread that accepts there.
//!
//! Every member has the one listening socket, so the name is taken for exactly as long as a member
//! lives, stopped or not. Each has a thread that accepts, and whichever is quickest answers.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, ptr, thread};

use rustix::io::Errno;
use rustix::net::{Shutdown, SocketFlags, accept_with, shutdown};
use tensorferry_core::process::{locked, with_signals_blocked};
use tensorferry_core::{Error, Result};

use super::{Member, Members};
use crate::sys::{Descriptor, poll_readable, yield_to_other_members};

/// How soon the thread notices that the program has closed its descriptors.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// After a failure that leaves the client waiting, such as having no descriptor to spare.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Serves one accepted connection, or refuses it with false. It runs with the members locked.
pub type Answer = fn(&Arc<Member>, OwnedFd) -> bool;

pub struct Listener {
    pub socket: Descriptor,
    /// `None` if this process accepts by itself, and needs no thread.
    answer: Option<Answer>,
}

/// The thread that accepts. Dropping this ends it, which must be prompt: a socket that is polled
/// keeps its name even when closed, and clients would wait there for nobody.
pub struct Acceptor {
    /// `None` in a forked child.
    thread: Option<libc::pthread_t>,
    /// A socket that is shut down to wake the thread.
    shutdown_socket: Descriptor,
}

/// What the thread has.
struct AcceptLoop {
    member: Weak<Member>,
    answer: Answer,
    /// The listening socket and the shutdown socket. They are only polled, which harms no file that
    /// gets their numbers.
    watched: [RawFd; 2],
}

impl Member {
    /// Keeps a listening socket, unless it has one already. The members are locked.
    pub fn listen_on(self: &Arc<Self>, socket: OwnedFd, answer: Option<Answer>) -> Result<()> {
        let listener = Listener { socket: Descriptor::new(socket)?, answer };
        self.listener.set(listener).map_or(Ok(()), |()| self.start_acceptor())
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

    /// The listening socket, unless the program has closed either socket. The members are locked.
    fn usable_listener(&self) -> Option<BorrowedFd<'_>> {
        locked(&self.resources).acceptor.as_ref()?.shutdown_socket.get().ok()?;
        self.listener.get()?.socket.get().ok()
    }

    fn start_acceptor(self: &Arc<Self>) -> Result<()> {
        let Some(&Listener { ref socket, answer: Some(answer) }) = self.listener.get() else {
            return Ok(());
        };
        let unbound = UnixDatagram::unbound().map_err(Error::os("create an arena's socket"))?;
        let shutdown_socket = Descriptor::new(unbound.into())?;
        let watched = [socket, &shutdown_socket].map(|it| it.unchecked().as_raw_fd());
        let thread = Some(AcceptLoop { member: Arc::downgrade(self), answer, watched }.start()?);
        locked(&self.resources).acceptor = Some(Acceptor { thread, shutdown_socket });
        Ok(())
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        let Some(thread) = self.thread else { return };
        // Should this fail, the thread's poll still times out.
        let _ = self.shutdown_socket.get().map(|socket| shutdown(socket, Shutdown::Both));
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
        let mut thread = 0;
        // SAFETY: the box goes to the new thread.
        let status = with_signals_blocked(|| unsafe {
            libc::pthread_create(&raw mut thread, ptr::null(), run, accept_loop.cast())
        });
        if status != 0 {
            // SAFETY: no thread was made, so the box is still ours.
            drop(unsafe { Box::from_raw(accept_loop) });
            return Err(Error::os("start a thread")(io::Error::from_raw_os_error(status)));
        }
        Ok(thread)
    }

    fn serve(self) {
        while self.member.strong_count() > 0 {
            if !poll_readable(self.watched, POLL_INTERVAL) {
                continue;
            }
            let Some(member) = self.member.upgrade() else { return };
            // A `fork` waits for this guard, so no child keeps a client's connection or ticket.
            let members = Members::lock();
            let listener = member.usable_listener();
            let outcome = listener.map(|listener| {
                let client = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
                Ok((self.answer)(&member, client))
            });
            // In this order: the last handle calls drivers as it goes.
            drop((members, member));
            match outcome {
                Some(Ok(true) | Err(Errno::AGAIN)) => {}
                Some(Ok(false)) => yield_to_other_members(self.watched[0]),
                Some(Err(_)) => thread::sleep(RETRY_INTERVAL),
                None => return,
            }
        }
    }
}
