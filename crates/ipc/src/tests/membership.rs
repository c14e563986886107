//! A member table that is wide, and one that is full.

use std::thread;

use tensorferry_core::{DType, Device, Error};

use super::{Child, Counters, invariants, seed_of, shared_pattern};
use crate::api::Arena;
use crate::join::Ticket;
use crate::layout::Role;
use crate::sys::FileDescription;

/// Takes `count` slots, or all that are left, until the description is dropped.
fn occupy(arena: &Arena, count: usize) -> (FileDescription, usize) {
    let region = &arena.member.region;
    let description = FileDescription::reopen(region.file.get().unwrap()).unwrap();
    let taken = (0..count)
        .map_while(|_| region.members().lease(&description, Role::Member, 0).unwrap())
        .count();
    (description, taken)
}

/// Forks a child that inherits a tensor, which the parent then drops and tries to overwrite.
fn inherited_tensor_is_safe(arena: &Arena, in_child: impl FnOnce()) {
    let counters = Counters::new(1);
    let tensor = shared_pattern(arena, 1, 100);
    let child = Child::fork(|| {
        while counters.get(0) == 0 {
            thread::yield_now();
        }
        assert_eq!(seed_of(&tensor), 1);
        in_child();
    });
    drop(tensor);
    assert_eq!(arena.stats().unwrap().live_bytes, 800);
    drop(shared_pattern(arena, 2, 100));
    counters.set(0, 1);
    assert!(child.finished());
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
    invariants::check(arena);
}

#[test]
fn the_thousandth_member_holds_blocks_like_the_first() {
    let arena = Arena::new().unwrap();
    let _others = occupy(&arena, 1030);
    inherited_tensor_is_safe(&arena, || assert_eq!(arena.stats().unwrap().members, 1032));
}

#[test]
fn a_child_forked_into_a_full_table_keeps_its_views_and_is_told_why_it_can_do_no_more() {
    let arena = Arena::new().unwrap();
    let (others, taken) = occupy(&arena, usize::MAX);
    assert!(taken >= 1024);
    inherited_tensor_is_safe(&arena, || {
        let error = arena.empty(&[1], DType::UInt8, Device::cpu()).unwrap_err();
        assert!(error.to_string().contains("member table was full"), "{error}");
    });
    let refusal = Ticket::new(&arena).map(drop);
    assert!(matches!(refusal, Err(Error::ArenaFull { message, .. }) if message.contains("member")));

    drop(others);
    assert!(Ticket::new(&arena).is_ok());
}

#[test]
fn slots_of_dead_children_are_reused_before_new_ones() {
    let arena = Arena::new().unwrap();
    (0..200).for_each(|_| assert!(Child::fork(|| ()).finished()));
    assert_eq!(arena.member.region.holder_words(), 1);
}
