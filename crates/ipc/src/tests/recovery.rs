//! What a panic, a fork or a kill must not leave behind, beyond the queue's own words.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use tensorferry_core::Wait;
use tensorferry_core::process::locked;

use super::{Child, die_after_store, invariants, pattern, poll, seed_of};
use crate::api::Arena;
use crate::channel::{Queue, WATCHERS};
use crate::message::{Copying, Token};

#[test]
fn the_next_holder_repairs_after_a_panic_under_the_lock() {
    let arena = Arena::with_limit(1 << 20).unwrap();
    let queue = Queue::new(&arena, 0).unwrap();
    queue.put(pattern(1, 10)).unwrap();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let _guard = arena.member.lock(Wait::FOREVER).unwrap();
        queue.state().tail.set(0);
        panic!("half done");
    }));
    assert!(outcome.is_err());
    queue.put(pattern(2, 10)).unwrap();
    let seeds = std::iter::from_fn(|| Some(seed_of(&poll(&queue)?.try_into().unwrap())));
    assert_eq!(seeds.collect::<Vec<_>>(), [1, 2]);
    invariants::check(&arena);
}

#[test]
fn a_child_forked_while_another_thread_is_in_get_async_can_use_it() {
    let queue = Queue::new(&Arena::new().unwrap(), 0).unwrap();
    let ((tell, is_locked), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let other = thread::spawn(move || {
        let _guard = locked(&WATCHERS.get().wakers);
        tell.send(()).unwrap();
        let _ = released.recv();
    });
    is_locked.recv().unwrap();
    let child = Child::fork(|| {
        let (mut future, mut context) =
            (pin!(queue.get_async()), Context::from_waker(Waker::noop()));
        assert!(future.as_mut().poll(&mut context).is_pending());
        queue.put(1).unwrap();
        assert!(future.poll(&mut context).is_ready());
    });
    drop(release);
    other.join().unwrap();
    assert!(child.finished());
}

/// Sends one end of a new socket that has `byte` to be read, and returns the other end.
fn send_socket(queue: &Queue, byte: u8) -> UnixStream {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.write_all(&[byte]).unwrap();
    let mut builder = queue.builder();
    builder.push(&Token::File);
    builder.set_files(&[OwnedFd::from(theirs)], Wait::FOREVER).unwrap();
    queue.send(&builder, Copying::IfNeeded, Wait::FOREVER).unwrap();
    ours
}

fn receive_byte(queue: &Queue) -> Option<u8> {
    let file = queue.receive(Wait::at_most(Duration::ZERO), |reader| reader.file()).ok()?;
    let mut byte = [0];
    File::from(file.unwrap()).read_exact(&mut byte).unwrap();
    Some(byte[0])
}

#[test]
fn a_kill_anywhere_among_files_loses_no_other_and_leaks_none() {
    let stores = (0..).take_while(|&store| {
        let arena = Arena::with_limit(1 << 20).unwrap();
        let [kept, busy] = [(); 2].map(|()| Queue::new(&arena, 0).unwrap());
        let ends = [send_socket(&kept, 1), send_socket(&busy, 2)];
        let child = Child::fork(|| {
            die_after_store(store);
            send_socket(&busy, 3);
            assert_eq!([receive_byte(&busy), receive_byte(&busy)], [Some(2), Some(3)]);
        });
        let finished = child.finished();
        invariants::check(&arena);
        assert_eq!(receive_byte(&kept), Some(1));
        drop(busy);
        invariants::check(&arena);
        for mut end in ends {
            end.set_nonblocking(true).unwrap();
            let is_open = end.read(&mut [0]).is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
            assert!(!is_open, "a descriptor was left behind");
        }
        !finished
    });
    assert!(stores.count() > 20);
}
