//! Shared memory that is not what it should be gives errors, never a wild access.

use tensorferry_core::Error;

use super::{pattern, poll};
use crate::api::Arena;
use crate::channel::Queue;
use crate::join::{RedeemedTicket, Ticket};
use crate::layout::{Block, Kind};

#[test]
fn another_layout_version_is_refused_by_name() {
    let arena = Arena::new().unwrap();
    let ticket = Ticket::new(&arena).unwrap();
    arena.member.region.header().preamble[1].set(99);
    let refusal = RedeemedTicket::new(ticket.fd().try_clone_to_owned().unwrap(), ticket.number());
    assert!(matches!(refusal, Err(Error::Arena(text)) if text.contains("layout version 99")));
}

#[test]
fn a_descriptor_of_something_else_is_refused() {
    let other = std::fs::File::open("/dev/zero").unwrap();
    let refusal = RedeemedTicket::new(other.into(), 1);
    assert!(matches!(refusal, Err(Error::Arena(text)) if text.contains("for something else")));
}

#[test]
fn offsets_and_numbers_that_point_outside_are_errors() {
    let damages: [(Kind, fn(Block)); 6] = [
        (Kind::Data, |block| block.start.set(u64::MAX - 63)),
        (Kind::Data, |block| block.payload.set(1 << 60)),
        (Kind::Data, |block| block.payload.set(8)),
        (Kind::Entry, |block| block.start.set(1 << 50)),
        (Kind::Entry, |block| block.payload.set(9)),
        (Kind::Queue, |block| block.queue_state().unwrap().head.set(u32::MAX)),
    ];
    for (kind, damage) in damages {
        let arena = Arena::new().unwrap();
        let [queue, healthy] = [(); 2].map(|()| Queue::new(&arena, 0).unwrap());
        queue.put(pattern(1, 100)).unwrap();
        damage(arena.member.region.blocks().find(|block| block.kind() == kind).unwrap());
        assert!(queue.get().is_err());
        assert!(poll(&healthy).is_none());
    }
}
