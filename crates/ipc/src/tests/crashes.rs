//! Kills a real process after each of its stores to shared metadata, in turn.

use tensorferry_core::{Tensor, Wait};

use super::{Child, Counters, die_after_store, invariants, pattern, poll, seed_of, shared_pattern};
use crate::api::{Arena, Value};
use crate::channel::Queue;
use crate::join::{RedeemedTicket, Ticket};

const LIMIT: u64 = 1 << 20;
const KEPT: u64 = 100;

/// Indices into `Counters`. Messages have the seeds 0, 1, 2, ... in the order that they are sent.
const SENT: usize = 0;
const RECEIVED: usize = 1;
const RECEIVING: usize = 2;

struct Fixture {
    arena: Arena,
    queue: Queue,
    kept: Tensor,
    counters: Counters,
}

impl Fixture {
    fn new() -> Self {
        let arena = Arena::with_limit(LIMIT).unwrap();
        let queue = Queue::new(&arena, 8).unwrap();
        let kept = shared_pattern(&arena, KEPT, 50);
        let fixture = Self { arena, queue, kept, counters: Counters::new(3) };
        fixture.send(|seed| pattern(seed, 10));
        fixture.send(|seed| pattern(seed, 600));
        fixture
    }

    fn send(&self, make: impl FnOnce(u64) -> Tensor) {
        let seed = self.counters.get(SENT);
        self.queue.put(Value::List(vec![make(seed).into(), self.kept.clone().into()])).unwrap();
        self.counters.set(SENT, seed + 1);
    }

    fn receive(&self) -> Option<u64> {
        let Value::List(items) = poll(&self.queue)? else { panic!("not a list") };
        let seeds: Vec<_> = items.into_iter().map(|it| seed_of(&it.try_into().unwrap())).collect();
        assert_eq!(seeds[1], KEPT);
        Some(seeds[0])
    }

    fn receive_on_record(&self) {
        self.counters.set(RECEIVING, 1);
        assert_eq!(self.receive(), Some(self.counters.get(RECEIVED)));
        self.counters.set(RECEIVED, self.counters.get(RECEIVED) + 1);
        self.counters.set(RECEIVING, 0);
    }

    /// What must hold once the other processes are gone, wherever they were killed.
    fn check(self) {
        invariants::check(&self.arena);
        // Anything freed too early is now overwritten.
        let scribbles: Vec<_> =
            [1, 10, 50, 600, 20_000].map(|len| shared_pattern(&self.arena, 7, len)).into();
        let left: Vec<_> = std::iter::from_fn(|| self.receive()).collect();
        let [sent, received, receiving] =
            [SENT, RECEIVED, RECEIVING].map(|at| self.counters.get(at));
        let outcomes =
            (0..=receiving).flat_map(|lost| [received + lost..sent, received + lost..sent + 1]);
        assert!(
            outcomes.map(Vec::from_iter).any(|it| it == left),
            "{left:?} of {received}..{sent}"
        );
        assert_eq!(seed_of(&self.kept), KEPT);
        drop(scribbles);
        let stats = self.arena.stats().unwrap();
        assert_eq!((stats.live_bytes, stats.members), (self.kept.nbytes() as u64, 1));
        invariants::check(&self.arena);
    }
}

/// Runs `work` in a child that dies after the given store. True if it got to its end first.
fn survives(fixture: &Fixture, store: i64, work: impl FnOnce(&Fixture)) -> bool {
    let child = Child::fork(|| {
        die_after_store(store);
        work(fixture);
    });
    child.finished()
}

fn crash_everywhere(work: fn(&Fixture)) {
    let stores = (0..).take_while(|&store| {
        let fixture = Fixture::new();
        let finished = survives(&fixture, store, work);
        fixture.check();
        !finished
    });
    assert!(stores.count() > 20, "the crash points are not being hit");
}

fn traffic(fixture: &Fixture) {
    fixture.send(|seed| pattern(seed, 100));
    fixture.receive_on_record();
    fixture.send(|seed| shared_pattern(&fixture.arena, seed, 12_000));
    (0..3).for_each(|_| fixture.receive_on_record());
    fixture.send(|seed| pattern(seed, 3));
}

/// Each tensor takes over the block of the one just received, which had another payload.
fn steady_stream(fixture: &Fixture) {
    for len in [12, 598, 11] {
        fixture.receive_on_record();
        fixture.send(|seed| pattern(seed, len));
    }
}

fn nested_queues(fixture: &Fixture) {
    let [outer, inner, circular] = [(); 3].map(|()| Queue::new(&fixture.arena, 0).unwrap());
    inner.put(pattern(1, 20)).unwrap();
    inner.put(fixture.kept.clone()).unwrap();
    inner.put(fixture.queue.clone()).unwrap();
    outer.put(inner).unwrap();
    circular.put(pattern(2, 20)).unwrap();
    circular.put(circular.clone()).unwrap();
    drop((outer, circular));
    (0..2).for_each(|_| fixture.arena.member.clean_up(Wait::FOREVER).unwrap());
}

/// Leaves warm holes that are each too small, so that they must be given back first.
fn trimming(fixture: &Fixture) {
    let eighth = LIMIT as usize / 8 / 8;
    for _ in 0..2 {
        let mut tensors: Vec<_> =
            (0..6).map(|_| Some(shared_pattern(&fixture.arena, 5, eighth))).collect();
        for hole in [0, 2, 4] {
            tensors[hole] = None;
        }
        shared_pattern(&fixture.arena, 6, 3 * eighth);
    }
    assert!(fixture.arena.share(pattern(0, LIMIT as usize / 8)).is_err());
}

fn tickets(fixture: &Fixture) {
    let ticket = Ticket::new(&fixture.arena).unwrap();
    let carried = ticket.carry_tensor(&shared_pattern(&fixture.arena, 9, 30)).unwrap();
    let redeemed = RedeemedTicket::new(ticket.fd().try_clone_to_owned().unwrap(), ticket.number());
    assert_eq!(seed_of(&redeemed.unwrap().tensor(&carried).unwrap()), 9);
    fixture.arena.stats().unwrap();
}

#[test]
fn a_kill_anywhere_in_put_or_get_loses_nothing_else() {
    crash_everywhere(traffic);
}

#[test]
fn a_kill_anywhere_in_reusing_a_released_block_loses_nothing_else() {
    crash_everywhere(steady_stream);
}

#[test]
fn a_kill_anywhere_among_nested_queues_leaks_nothing() {
    crash_everywhere(nested_queues);
}

#[test]
fn a_kill_anywhere_in_trimming_keeps_the_limit() {
    crash_everywhere(trimming);
}

#[test]
fn a_kill_anywhere_in_passing_a_ticket_leaks_nothing() {
    crash_everywhere(tickets);
}

#[test]
fn a_kill_anywhere_in_forking_leaks_nothing() {
    crash_everywhere(|fixture| {
        let _held: Vec<_> = (0..4).map(|seed| shared_pattern(&fixture.arena, seed, 8)).collect();
        // The grandchild is reparented if its parent is killed, but has left the arena by then:
        // the parent makes no store while it waits.
        Child::fork(|| ()).finished();
    });
}

#[test]
fn the_rescuer_may_be_killed_anywhere_too() {
    type Work = fn(&Fixture);
    let victims: [(Work, &[i64]); 3] =
        [(traffic, &[30, 95, 160, 290]), (nested_queues, &[200, 420]), (trimming, &[400, 520])];
    for (work, store) in
        victims.into_iter().flat_map(|(work, all)| all.iter().map(move |it| (work, *it)))
    {
        let stores = (0..).take_while(|&rescuers_store| {
            let fixture = Fixture::new();
            assert!(!survives(&fixture, store, work));
            let finished =
                survives(&fixture, rescuers_store, |fixture| drop(fixture.arena.stats()));
            fixture.check();
            !finished
        });
        assert!(stores.count() > 10, "the crash points are not being hit");
    }
}
