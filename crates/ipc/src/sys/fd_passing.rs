//! Descriptors in a socket that only we have. They keep their files open while they wait there,
//! whatever becomes of the process that sent them.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};

/// The kernel's limit for one datagram.
pub const MAX_DESCRIPTORS: usize = 253;

/// Enough for the fork server's message that starts a child.
const SPARE_DESCRIPTORS: usize = 16;

const ROOM: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// One datagram: some numbers, and some descriptors.
#[derive(Default)]
pub struct Datagram {
    pub numbers: Vec<u64>,
    /// Fewer than were sent, if this process has no room for them all.
    pub descriptors: Vec<OwnedFd>,
}

/// Two ends, neither of which ever blocks.
pub fn pair() -> Result<(OwnedFd, OwnedFd)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    socketpair(AddressFamily::UNIX, SocketType::DGRAM, flags, None)
}

pub fn send(socket: impl AsFd, numbers: &[u64], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_ne_bytes()).collect();
    let mut room = [MaybeUninit::uninit(); ROOM];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS);
    }
    sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Like [`send`] to an empty pair, but it leaves the user some descriptors to pass: the kernel
/// refuses every message with one once a user has more of them unread than `ulimit -n`.
pub fn send_leaving_room(
    (receiver, sender): (BorrowedFd<'_>, BorrowedFd<'_>),
    numbers: &[u64],
    descriptors: &[BorrowedFd<'_>],
) -> Result<()> {
    send(sender, &[0], &descriptors[..1].repeat(SPARE_DESCRIPTORS))?;
    let sent = send(sender, numbers, descriptors);
    receive_numbers(receiver, RecvFlags::empty()).and(sent)
}

/// The oldest datagram, or an empty datagram if there is none. With `PEEK` it stays there.
pub fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Datagram> {
    receive_into(socket, flags, &mut [MaybeUninit::uninit(); ROOM])
}

/// Like [`receive`], but opens none of the descriptors.
pub fn receive_numbers(socket: impl AsFd, flags: RecvFlags) -> Result<Vec<u64>> {
    receive_into(socket, flags, &mut []).map(|datagram| datagram.numbers)
}

fn receive_into(
    socket: impl AsFd,
    flags: RecvFlags,
    room: &mut [MaybeUninit<u8>],
) -> Result<Datagram> {
    let mut words = [[0; 8]; MAX_DESCRIPTORS + 1];
    let mut control = RecvAncillaryBuffer::new(room);
    let bytes = &mut [IoSliceMut::new(words.as_flattened_mut())];
    let len = match recvmsg(socket, bytes, &mut control, flags | RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN) => return Ok(Datagram::default()),
        received => received?.bytes / 8,
    };
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok(Datagram {
        numbers: words[..len].iter().copied().map(u64::from_ne_bytes).collect(),
        descriptors,
    })
}
