//! Kills a real process after each store that it makes for device memory, in turn.
//!
//! The driver is started only in children: a process that had started it could not fork them.

use std::sync::LazyLock;
use std::time::Duration;

use tensorferry_core::{DType, Device, DeviceType, Error, Tensor, Wait, register_backend};
use tensorferry_sim::{Options, Sim};

use super::{Child, Counters, die_after_store, invariants, pattern, poll, seed_of};
use crate::api::Arena;
use crate::channel::{Queue, drain_fences};
use crate::layout::QUARANTINE;
use crate::storage::lend;

static SIM: LazyLock<(Sim, DeviceType)> = LazyLock::new(|| {
    let sim = Sim::new(Options::named("sim"));
    (sim.clone(), register_backend(sim).unwrap())
});

fn device(index: u32) -> Device {
    SIM.1.device(index).unwrap()
}

fn uploaded(seed: u64, len: usize, index: u32) -> Tensor {
    pattern(seed, len).to(device(index)).unwrap()
}

/// Runs `work` once for each of its stores, killed there, in an arena that has one device message.
/// Whatever is in the queue afterwards has the seeds 0, 1, 2, ..., but may end in a broken one.
fn at_every_store(work: impl Fn(&Arena, &Queue)) {
    LazyLock::force(&SIM);
    for store in 0.. {
        let arena = Arena::with_limit(4 << 20).unwrap();
        let queue = Queue::new(&arena, 0).unwrap();
        let first = Child::fork(|| {
            queue.put(uploaded(0, 100, 0)).unwrap();
            drain_fences(Wait::FOREVER).unwrap();
        });
        assert!(first.finished());
        let victim = Child::fork(|| {
            die_after_store(store);
            work(&arena, &queue);
        });
        let finished = victim.finished();
        invariants::check(&arena);
        let survivor = Child::fork(|| {
            let scribble = arena.share(uploaded(99, 100, 0)).unwrap();
            for seed in 0.. {
                match queue.get_timeout(Duration::ZERO) {
                    Ok(message) => assert_eq!(seed_of(&message.try_into().unwrap()), seed),
                    Err(Error::Timeout(_) | Error::PeerDied(_)) if seed > 0 => break,
                    Err(error) => panic!("{error}"),
                }
            }
            drop(scribble);
        });
        assert!(survivor.finished() && queue.is_empty());
        assert_eq!(arena.stats().unwrap().live_bytes, 0);
        invariants::check(&arena);
        if finished {
            return assert!(store > 20);
        }
    }
}

#[test]
fn a_sender_may_die_at_any_store_while_it_adds_a_pool_and_a_segment() {
    at_every_store(|_, queue| {
        queue.put(uploaded(1, 50_000, 1)).unwrap();
        drain_fences(Wait::FOREVER).unwrap();
    });
}

#[test]
fn a_member_may_die_at_any_store_while_it_gives_a_segment_back() {
    at_every_store(|arena, _| {
        drop(arena.empty(&[2 << 20], DType::UInt8, device(0)).unwrap());
        // This fits the limit only once the first has gone.
        arena.empty(&[3 << 20], DType::UInt8, device(0)).unwrap();
    });
}

#[test]
fn a_lender_may_die_at_any_store() {
    at_every_store(|_, queue| queue.put(lend(&uploaded(1, 100, 0)).unwrap()).unwrap());
}

#[test]
fn a_writer_may_die_at_any_store_while_it_replaces_a_device_version() {
    LazyLock::force(&SIM);
    let stores = (0..).take_while(|&number| {
        let store = Arena::with_limit(4 << 20).unwrap().store();
        let put = |seed, len| assert_eq!(store.put("w", uploaded(seed, len, 0)).unwrap(), seed);
        assert!(Child::fork(|| put(1, 100)).finished());
        let victim = Child::fork(|| {
            die_after_store(number);
            put(2, 200);
        });
        let finished = victim.finished();
        invariants::check(store.arena());
        let survivor = Child::fork(|| {
            let _scribbles = [100, 200].map(|len| store.arena().share(uploaded(9, len, 0)));
            let (version, tensor) = store.wait("w", finished.into(), Some(Duration::ZERO)).unwrap();
            assert_eq!(seed_of(&tensor.try_into().unwrap()), version);
        });
        assert!(survivor.finished());
        store.delete("w").unwrap();
        assert_eq!(store.arena().stats().unwrap().live_bytes, 0);
        !finished
    });
    assert!(stores.count() > 20);
}

#[test]
fn a_dead_members_device_block_is_not_reused_at_once() {
    LazyLock::force(&SIM);
    let (arena, counters) = (Arena::with_limit(1 << 20).unwrap(), Counters::new(1));
    let whole = || arena.empty(&[1 << 20], DType::UInt8, device(0)).unwrap();
    assert!(Child::fork(|| std::mem::forget(whole())).finished());
    let died = std::time::Instant::now();
    assert_eq!(arena.stats().unwrap().live_bytes, 0);
    assert!(Child::fork(|| counters.set(0, whole().nbytes() as u64)).finished());
    assert_eq!(counters.get(0), 1 << 20);
    assert!(died.elapsed() > QUARANTINE - Duration::from_millis(5));
}

#[test]
fn a_normal_exit_waits_for_the_device_to_write_what_was_sent() {
    LazyLock::force(&SIM);
    let queue = Queue::new(&Arena::new().unwrap(), 0).unwrap();
    let sender = Child::fork(|| {
        let tensor = uploaded(5, 100, 0);
        let _gate = SIM.0.hold(0, 0, Duration::from_millis(300)).unwrap();
        queue.put(tensor).unwrap();
        std::process::exit(0);
    });
    assert!(sender.finished());
    let receive = || assert_eq!(seed_of(&poll(&queue).unwrap().try_into().unwrap()), 5);
    assert!(Child::fork(receive).finished());
}
