//! The other end of a Unix socket: whose it is, and whether it has sent anything.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::process::geteuid;
use tensorferry_core::Result;

/// Says whose the other end of a socket is, unless it is known to be our own user's. The kernel
/// notes that user when the other end connects, begins to listen or is made as one of a pair.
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

/// For a member that has refused a client. The client calls again, and another member, which may
/// by now have the client's user, gets the time to accept it.
pub fn yield_to_other_members(listener: RawFd) {
    // With others waiting, a stranger's calls must not hold them up.
    if !poll_readable([listener], Duration::ZERO) {
        thread::sleep(Duration::from_millis(5));
    }
}

/// Whether a socket has something to read, or its other end has gone, within `timeout`.
pub fn poll_readable<const N: usize>(sockets: [RawFd; N], timeout: Duration) -> bool {
    let mut wanted = sockets.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let milliseconds = timeout.as_micros().div_ceil(1000) as i32;
    // SAFETY: the call reads and writes `N` entries.
    unsafe { libc::poll(wanted.as_mut_ptr(), N as libc::nfds_t, milliseconds) > 0 }
}
