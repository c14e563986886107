//! `Queue::get_async`.

use std::task::{Context, Poll, Waker};
use std::thread;

use tensorferry::{Arena, Queue, Value};

use crate::rig::{SHORT_DELAY, block_on};

fn number(value: Value) -> i64 {
    let Value::Int(number) = value else { panic!("{value:?} is no number") };
    number
}

#[test]
fn a_message_wakes_the_task_that_awaits_it() {
    let queue = Queue::new(&Arena::new().unwrap(), 1).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(SHORT_DELAY);
            (0..500).for_each(|it| queue.put(Value::Int(it)).unwrap());
        });
        assert!((0..500).all(|it| number(block_on(queue.get_async()).unwrap()) == it));
    });
}

#[test]
fn futures_that_are_dropped_at_any_point_lose_nothing() {
    let queue = Queue::new(&Arena::new().unwrap(), 4).unwrap();
    let context = &mut Context::from_waker(Waker::noop());
    let mut forgotten = Box::pin(queue.get_async());
    assert!(forgotten.as_mut().poll(context).is_pending());
    thread::scope(|scope| {
        scope.spawn(|| (0..2000).for_each(|it| queue.put(Value::Int(it)).unwrap()));
        let mut received = Vec::new();
        while received.len() < 2000 {
            drop(queue.get_async());
            match Box::pin(queue.get_async()).as_mut().poll(context) {
                Poll::Ready(message) => received.push(number(message.unwrap())),
                Poll::Pending => thread::yield_now(),
            }
        }
        assert!(received.into_iter().eq(0..2000));
    });
}
