//! Kills a real process after each of its stores to shared metadata, in turn.

use tensorferry_core::{Tensor, Wait};

use super::{Board, Child, die_after_store, invariants, pattern, poll, seed_of, shared_pattern};
use crate::{Arena, Queue, RedeemedTicket, Ticket, Value};

const LIMIT: u64 = 1 << 20;
const KEPT: u64 = 100;

/// The board's counters. Messages have the seeds 0, 1, 2, ... in the order that they are sent.
const SENT: usize = 0;
const RECEIVED: usize = 1;
const RECEIVING: usize = 2;

struct Scene {
    arena: Arena,
    queue: Queue,
    kept: Tensor,
    board: Board,
}

impl Scene {
    fn new() -> Self {
        let arena = Arena::with_limit(LIMIT).unwrap();
        let queue = Queue::new(&arena, 8).unwrap();
        let kept = shared_pattern(&arena, KEPT, 50);
        let scene = Self { arena, queue, kept, board: Board::new(3) };
        scene.send(|seed| pattern(seed, 10));
        scene.send(|seed| pattern(seed, 600));
        scene
    }

    fn send(&self, make: impl FnOnce(u64) -> Tensor) {
        let seed = self.board.get(SENT);
        self.queue.put(Value::List(vec![make(seed).into(), self.kept.clone().into()])).unwrap();
        self.board.set(SENT, seed + 1);
    }

    fn receive(&self) -> Option<u64> {
        let Value::List(items) = poll(&self.queue)? else { panic!("not a list") };
        let seeds: Vec<_> = items.into_iter().map(|it| seed_of(&it.try_into().unwrap())).collect();
        assert_eq!(seeds[1], KEPT);
        Some(seeds[0])
    }

    fn receive_on_record(&self) {
        self.board.set(RECEIVING, 1);
        assert_eq!(self.receive(), Some(self.board.get(RECEIVED)));
        self.board.set(RECEIVED, self.board.get(RECEIVED) + 1);
        self.board.set(RECEIVING, 0);
    }

    /// What must hold once the other processes are gone, wherever they were killed.
    fn check(self) {
        invariants::check(&self.arena);
        // Anything freed too early is now overwritten.
        let scribbles: Vec<_> =
            [1, 10, 50, 600, 20_000].map(|len| shared_pattern(&self.arena, 7, len)).into();
        let left: Vec<_> = std::iter::from_fn(|| self.receive()).collect();
        let [sent, received, receiving] = [SENT, RECEIVED, RECEIVING].map(|at| self.board.get(at));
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
fn survives(scene: &Scene, store: i64, work: impl FnOnce(&Scene)) -> bool {
    let child = Child::fork(|| {
        die_after_store(store);
        work(scene);
    });
    child.finished()
}

fn crash_everywhere(work: fn(&Scene)) {
    let stores = (0..).take_while(|&store| {
        let scene = Scene::new();
        let finished = survives(&scene, store, work);
        scene.check();
        !finished
    });
    assert!(stores.count() > 20, "the crash points are not being hit");
}

fn traffic(scene: &Scene) {
    scene.send(|seed| pattern(seed, 100));
    scene.receive_on_record();
    scene.send(|seed| shared_pattern(&scene.arena, seed, 12_000));
    (0..3).for_each(|_| scene.receive_on_record());
    scene.send(|seed| pattern(seed, 3));
}

/// Each tensor takes over the block of the one just received, which had another payload.
fn steady_stream(scene: &Scene) {
    for len in [12, 598, 11] {
        scene.receive_on_record();
        scene.send(|seed| pattern(seed, len));
    }
}

fn nested_queues(scene: &Scene) {
    let [outer, inner, circular] = [(); 3].map(|()| Queue::new(&scene.arena, 0).unwrap());
    inner.put(pattern(1, 20)).unwrap();
    inner.put(scene.kept.clone()).unwrap();
    inner.put(scene.queue.clone()).unwrap();
    outer.put(inner).unwrap();
    circular.put(pattern(2, 20)).unwrap();
    circular.put(circular.clone()).unwrap();
    drop((outer, circular));
    (0..2).for_each(|_| scene.arena.member.tidy(Wait::FOREVER).unwrap());
}

/// Leaves warm holes that are each too small, so that they must be given back first.
fn trimming(scene: &Scene) {
    let eighth = LIMIT as usize / 8 / 8;
    for _ in 0..2 {
        let mut tensors: Vec<_> =
            (0..6).map(|_| Some(shared_pattern(&scene.arena, 5, eighth))).collect();
        for hole in [0, 2, 4] {
            tensors[hole] = None;
        }
        shared_pattern(&scene.arena, 6, 3 * eighth);
    }
    assert!(scene.arena.share(pattern(0, LIMIT as usize / 8)).is_err());
}

fn tickets(scene: &Scene) {
    let ticket = Ticket::new(&scene.arena).unwrap();
    let carried = ticket.carry_tensor(&shared_pattern(&scene.arena, 9, 30)).unwrap();
    let admission = RedeemedTicket::new(ticket.fd().try_clone_to_owned().unwrap(), ticket.number());
    assert_eq!(seed_of(&admission.unwrap().tensor(&carried).unwrap()), 9);
    scene.arena.stats().unwrap();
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
    crash_everywhere(|scene| {
        let _held: Vec<_> = (0..4).map(|seed| shared_pattern(&scene.arena, seed, 8)).collect();
        // The grandchild is reparented if its parent is killed, but has left the arena by then:
        // the parent makes no store while it waits.
        Child::fork(|| ()).finished();
    });
}

#[test]
fn the_rescuer_may_be_killed_anywhere_too() {
    type Work = fn(&Scene);
    let victims: [(Work, &[i64]); 3] =
        [(traffic, &[30, 95, 160, 290]), (nested_queues, &[200, 420]), (trimming, &[400, 520])];
    for (work, store) in
        victims.into_iter().flat_map(|(work, all)| all.iter().map(move |it| (work, *it)))
    {
        let stores = (0..).take_while(|&rescuers_store| {
            let scene = Scene::new();
            assert!(!survives(&scene, store, work));
            let finished = survives(&scene, rescuers_store, |scene| drop(scene.arena.stats()));
            scene.check();
            !finished
        });
        assert!(stores.count() > 10, "the crash points are not being hit");
    }
}
