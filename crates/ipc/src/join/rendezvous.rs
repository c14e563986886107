//! Joining an arena by its name, or being the one to create it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use tensorferry_core::{Error, Result, Wait};

use super::{Linger, RedeemedTicket, Ticket, change_linger};
use crate::layout::{check_layout, check_limit};
use crate::member::{Member, Members};
use crate::sys::{Connection, SocketName, check_user, fd_passing, name_of, poll_readable};

/// How long an arena's members may all be stopped.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

/// A member may be stopped between accepting and answering. After this long, and then twice as
/// long each time, a new connection gives the others a chance.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(250);

const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// How often to call at a name that another user took. One member may have become our user since,
/// as a daemon does, while the others refuse us.
const MAX_REFUSALS: u32 = 20;

/// Joins the arena that has this name. If there is none, it is made if `create` is set.
pub fn open_named(name: &str, limit: Option<u64>, create: bool, wait: Wait) -> Result<Arc<Member>> {
    limit.map(check_limit).transpose()?;
    let (address, wait) = (SocketName::new(name)?, wait.capped(JOIN_TIMEOUT));
    let (mut answer_timeout, mut stranger, mut refusals) = (FIRST_ANSWER_TIMEOUT, None, 0);
    while wait.next_sleep().is_some() && refusals < MAX_REFUSALS {
        let member = match address.connect()? {
            Connection::Connected(socket) => {
                let answer = wait.capped(answer_timeout);
                answer_timeout = JOIN_TIMEOUT.min(answer_timeout * 2);
                stranger = check_user(socket.as_fd()).err();
                refusals += u32::from(stranger.is_some());
                join_through(name, socket, stranger.is_none(), answer)?
            }
            Connection::Busy => None,
            Connection::NoListener if create => create_named(&address, limit)?,
            Connection::NoListener => {
                return Err(Error::NotFound(format!("no arena is named {name:?}")));
            }
        };
        match member {
            Some(member) => return Ok(member),
            None => wait.sleep(|| thread::sleep(RETRY_INTERVAL))?,
        }
    }
    if let Some(owner) = stranger {
        return Err(Error::Denied(format!("the arena {name:?} belongs to {owner}")));
    }
    let text = format!(
        "timed out: no member of the arena {name:?} answers; all may be stopped, or have become \
         another user"
    );
    Err(Error::Timeout(text.into()))
}

/// Gives an arena a name, unless it has one. Returns the name that it then has.
pub fn listen_at(member: &Arc<Member>, name: &str) -> Result<String> {
    let (address, _members) = (SocketName::new(name)?, Members::lock());
    member.id()?;
    if let Some(listener) = member.listener.get() {
        return name_of(listener.socket.get()?);
    }
    let taken = || Error::Invalid(format!("another arena is named {name:?}"));
    member.listen_on(address.bind()?.ok_or_else(taken)?, Some(answer_client)).map(|()| name.into())
}

/// Creates the arena, unless another process is quicker.
fn create_named(address: &SocketName, limit: Option<u64>) -> Result<Option<Arc<Member>>> {
    // A child forked meanwhile would keep the name, and not answer to it.
    let mut members = Members::lock();
    let Some(listener) = address.bind()? else { return Ok(None) };
    let member = members.create(limit)?;
    change_linger(&member, Linger::Never, Linger::UntilRead);
    member.listen_on(listener, Some(answer_client))?;
    Ok(Some(member))
}

/// Joins with the ticket that a member sends, if one does in time. Unless our user took the name,
/// only a ticket that our user made is believed.
fn join_through(
    name: &str,
    socket: OwnedFd,
    is_our_name: bool,
    wait: Wait,
) -> Result<Option<Arc<Member>>> {
    loop {
        let Some(timeout) = wait.next_sleep() else { return Ok(None) };
        if wait.sleep(|| poll_readable([socket.as_raw_fd()], timeout))? {
            break;
        }
    }
    // The member may have died with our connection, or have been the last and left.
    let Ok(mut answer) = fd_passing::receive(socket, RecvFlags::empty()) else { return Ok(None) };
    if !is_our_name && answer.descriptors.last().is_none_or(|it| check_user(it.as_fd()).is_err()) {
        return Ok(None);
    }
    let Some(&layout) = answer.numbers.first() else { return Ok(None) };
    check_layout(&format!("the arena {name:?}"), layout)?;
    let &ticket = answer.numbers.get(1).ok_or_else(|| Error::ArenaFull {
        message: format!(
            "the arena {name:?} cannot take another process: its member table is full, or the \
             member that answered has reached its ulimit -n"
        ),
        backlog: false,
    })?;
    let socket = answer.descriptors.pop();
    let socket = socket.ok_or_else(|| Error::os("take a ticket to an arena")(Errno::MFILE))?;
    let known = Members::lock().living();
    let member = RedeemedTicket::new(socket, ticket as u32)?.member.clone();
    if !known.iter().any(|known| known.key() == member.key()) {
        member.joined_by_name.store(true, Relaxed);
        // The ticket may have come from a model's worker.
        member.set_tenant(None);
    }
    member.forget_dead_keeper();
    Ok(Some(member))
}

/// Every release answers with its layout version first. Then comes the ticket, if there is one.
/// Another user gets nothing, and the result is false.
pub fn answer_client(member: &Arc<Member>, client: OwnedFd) -> bool {
    let is_ours = check_user(client.as_fd()).is_ok();
    if is_ours {
        let layout = member.region.header().preamble[1].get();
        // A client that has left, or that gets nothing, is no harm: it asks again if it lives.
        let _ = match Ticket::issue_within(member, Duration::ZERO) {
            Ok(ticket) => {
                fd_passing::send(client, &[layout, ticket.number().into()], &[ticket.fd()])
            }
            Err(_) => fd_passing::send(client, &[layout], &[]),
        };
    }
    is_ours
}
