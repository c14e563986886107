//! Everything that must be true of an arena whenever its lock is free. It shares no logic with
//! recovery: each cache is recomputed here the slow and obvious way.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;

use rustix::net::RecvFlags;
use tensorferry_core::Wait;

use crate::api::Arena;
use crate::heap::Label;
use crate::layout::{ALIGNMENT, BUCKETS, Block, Kind, Region, Role, SEGMENT_SHIFT, page_size};
use crate::sys::{Word32, fd_passing};

/// Reaps, then checks. No other member may be running.
pub fn check(arena: &Arena) {
    let guard = arena.member.lock(Wait::FOREVER).unwrap();
    guard.reap().unwrap();
    guard.reap().unwrap();
    extents_tile_the_heap(guard.region);
    the_fd_store_has_just_the_segments(guard.region);
    lists_and_counters_agree(guard.region);
    exactly_the_reachable_blocks_live(guard.region);
}

fn walk<'a>(
    region: &'a Region,
    first: &Word32,
    next: impl for<'b> Fn(&'b Block) -> &'b Word32,
) -> Vec<Block<'a>> {
    let first = region.follow(first).unwrap();
    let all = std::iter::successors(first, |block| region.follow(next(block)).unwrap());
    let all: Vec<_> = all.take(region.records().len()).collect();
    assert!(all.len() < region.records().len(), "a list runs in a circle");
    all
}

fn of_kind(region: &Region, kind: Kind) -> impl Iterator<Item = Block<'_>> {
    region.blocks().filter(move |block| block.kind() == kind)
}

fn sorted_ids<'a>(blocks: impl IntoIterator<Item = Block<'a>>) -> Vec<u32> {
    let mut ids: Vec<_> = blocks.into_iter().map(|block| block.id).collect();
    ids.sort_unstable();
    ids
}

fn extents_tile_the_heap(region: &Region) {
    let devices = region.segments().map(|(number, segment)| (number, segment.len.get()));
    let mut tiled = 0;
    for (number, len) in devices.chain([(0, region.heap_len())]) {
        let inside = |it: &Block| it.kind() != Kind::Spare && it.segment() == number;
        let mut extents: Vec<_> = region.blocks().filter(inside).collect();
        extents.sort_by_key(|extent| extent.start.get());
        let (first, last, start) =
            (extents[0], extents[extents.len() - 1], (number as u64) << SEGMENT_SHIFT);
        assert_eq!((first.start.get(), first.before.get()), (start, 0));
        assert_eq!((last.end.get(), last.after.get()), (start + len, 0));
        for &[left, right] in extents.array_windows() {
            assert_eq!(left.end.get(), right.start.get());
            assert_eq!((left.after.get(), right.before.get()), (right.id, left.id));
            let is_free = matches!(left.kind(), Kind::Warm | Kind::Cold);
            assert!(!is_free || left.kind() != right.kind(), "free neighbours");
        }
        tiled += extents.len();
        for extent in extents {
            let unit = if extent.kind() == Kind::Cold { page_size() } else { ALIGNMENT };
            assert!(extent.len() > 0 && extent.len() % unit == 0 && extent.start.get() % unit == 0);
            assert!(!extent.kind().is_live() || extent.payload.get() <= extent.len());
        }
    }
    assert_eq!(tiled, region.blocks().filter(|it| it.kind() != Kind::Spare).count());
}

fn the_fd_store_has_just_the_segments(region: &Region) {
    let next = || fd_passing::receive(region.fd_store.reader.get().unwrap(), RecvFlags::empty());
    let list = next().unwrap();
    assert!(next().unwrap().numbers.is_empty(), "an old list remains");
    let serials: BTreeSet<_> = region.segments().map(|(_, it)| it.serial.get()).collect();
    assert_eq!(list.descriptors.len(), serials.len());
    assert_eq!(list.numbers.iter().skip(1).copied().collect::<BTreeSet<_>>(), serials);
    if !list.numbers.is_empty() {
        let files: Vec<_> = list.descriptors.iter().map(AsFd::as_fd).collect();
        fd_passing::send(region.fd_store.writer.get().unwrap(), &list.numbers, &files).unwrap();
    }
}

fn lists_and_counters_agree(region: &Region) {
    let spare = walk(region, &region.header().spare, |block| &block.next_free);
    assert_eq!(sorted_ids(spare), sorted_ids(of_kind(region, Kind::Spare)));
    let pools = region.header().pools.iter().enumerate();
    for (number, pool) in pools.filter(|(_, pool)| pool.limit.get() != 0) {
        let of_kind = |kind| of_kind(region, kind).filter(move |it| it.pool().unwrap() == number);
        for (lists, kind) in [(&pool.warm, Kind::Warm), (&pool.cold, Kind::Cold)] {
            let mut listed = Vec::new();
            for (class, head) in lists.heads.iter().enumerate() {
                assert_eq!(lists.occupied[class / 64].has_bit(class % 64), head.get() != 0);
                let mut previous = 0;
                for extent in walk(region, head, |block| &block.next_free) {
                    assert_eq!(extent.previous_free.get(), previous);
                    previous = extent.id;
                    listed.push(extent);
                }
            }
            assert_eq!(sorted_ids(listed), sorted_ids(of_kind(kind)));
        }
        let bytes = |kind| of_kind(kind).map(|block| block.len()).sum::<u64>();
        let used =
            [Kind::Data, Kind::Entry, Kind::Queue, Kind::Loan, Kind::File].map(bytes).iter().sum();
        assert_eq!(pool.used.get(), used);
        assert_eq!(pool.trimming.get(), bytes(Kind::Trimming));
        assert_eq!(pool.quarantined.get(), bytes(Kind::Quarantined));
        let free = bytes(Kind::Warm) + bytes(Kind::Trimming) + bytes(Kind::Quarantined);
        assert_eq!(pool.reserved.get(), used + free);
        assert!(pool.reserved.get() <= pool.limit.get());
        assert!(pool.trimmable.get() <= bytes(Kind::Warm));
        assert_eq!(pool.live_bytes.get(), of_kind(Kind::Data).map(|it| it.payload.get()).sum());
    }
}

fn the_topic_keeps_just_what_is_unread(region: &Region, topic: Block, entries: &[Block]) {
    let state = topic.queue_state().unwrap();
    let is_ours = |it: &Block| it.queue_state().unwrap().role.topic.get() == topic.id;
    let ours: Vec<_> = of_kind(region, Kind::Queue).filter(is_ours).collect();
    let listed = walk(region, &state.role.next_subscription, |subscription| {
        &subscription.queue_state().unwrap().role.next_subscription
    });
    assert_eq!(sorted_ids(listed), sorted_ids(ours.clone()));
    // SAFETY: no other member is running.
    let number =
        |it: &Block| u64::from_ne_bytes(*unsafe { it.contents() }.unwrap().last_chunk().unwrap());
    let newest = state.position.get();
    let slowest = ours.iter().map(|it| it.queue_state().unwrap().position.get()).min();
    let unread = (newest - slowest.unwrap_or(newest)).min(state.maxsize.get().max(1));
    let numbers: Vec<_> = entries.iter().map(number).collect();
    assert_eq!(numbers, Vec::from_iter(newest + 1 - unread..=newest));
}

fn exactly_the_reachable_blocks_live(region: &Region) {
    for holder in region.blocks().flat_map(|block| block.holders().collect::<Vec<_>>()) {
        assert_ne!(region.header().slots[holder].role.get(), Role::Vacant as u32);
    }
    let mut named = BTreeMap::<u32, u32>::new();
    let mut reachable = BTreeSet::new();
    let mut frontier: Vec<_> = region.blocks().filter(Block::is_held).collect();
    let mut keys = BTreeSet::new();
    for (number, bucket) in region.header().directory.buckets.iter().enumerate() {
        for entry in walk(region, bucket, |entry| &entry.next_entry) {
            let key = Label::of(entry).unwrap().key;
            assert_eq!(key.hash() as usize % BUCKETS, number);
            assert!(keys.insert(format!("{key:?}")), "{key:?} is listed twice");
            for block in entry.references().unwrap().map(Result::unwrap).chain([entry]) {
                *named.entry(block.id).or_default() += 1;
                frontier.push(block);
            }
        }
    }
    while let Some(block) = frontier.pop() {
        if reachable.insert(block.id) && block.kind() == Kind::Queue {
            let queue = block.queue_state().unwrap();
            let entries = walk(region, &queue.head, |entry| &entry.next_entry);
            assert_eq!(queue.len.get(), entries.len() as u64);
            assert_eq!(queue.tail.get(), entries.last().map_or(0, |entry| entry.id));
            if let Some(topic) = region.follow(&queue.role.topic).unwrap() {
                *named.entry(topic.id).or_default() += 1;
                frontier.push(topic);
            }
            if queue.role.is_topic.get() != 0 {
                the_topic_keeps_just_what_is_unread(region, block, &entries);
            }
            for entry in entries {
                for block in entry.references().unwrap().map(Result::unwrap).chain([entry]) {
                    *named.entry(block.id).or_default() += 1;
                    frontier.push(block);
                }
            }
        }
    }
    let live: Vec<_> = region.blocks().filter(|block| block.kind().is_live()).collect();
    assert_eq!(live.iter().map(|block| block.id).collect::<BTreeSet<_>>(), reachable);
    for block in live {
        assert_eq!(block.queued.get(), named.get(&block.id).copied().unwrap_or(0));
    }
}
