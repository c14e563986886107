//! Named arenas and the store, as a user of the crate sees them.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{process, thread};

use tensorferry::{Arena, Error, Tensor, Value};

#[test]
fn a_name_gives_one_arena_for_as_long_as_it_is_held() {
    let name = format!("rust test {}", process::id());
    let arena = Arena::open_with_limit(&name, 1 << 20).unwrap();
    let queue = arena.queue("frames", 2).unwrap();
    queue.put(7).unwrap();
    drop(arena);
    let again = Arena::join(&name).unwrap();
    assert_eq!((again.limit(), again.queue("frames", 0).unwrap().len()), (1 << 20, 1));
    again.set_linger(Duration::ZERO).unwrap();
    drop((again, queue));
    assert!(matches!(Arena::join(&name), Err(Error::NotFound(_))));
    assert!(matches!(Arena::open(""), Err(Error::Invalid(_))));
}

#[test]
fn a_message_waits_for_a_reader_after_its_sender_has_left() {
    let name = format!("rust linger {}", process::id());
    Arena::open(&name).unwrap().queue("frames", 0).unwrap().put(7).unwrap();
    let message = Arena::join(&name).unwrap().queue("frames", 0).unwrap().get().unwrap();
    assert!(matches!(message, Value::Int(7)));
    assert!(matches!(Arena::join(&name), Err(Error::NotFound(_))));
}

#[test]
fn a_reader_cannot_write_to_a_version() {
    let store = Arena::new().unwrap().store();
    store.put("w", Tensor::from_vec(vec![1i32], &[1]).unwrap()).unwrap();
    let tensor = Tensor::try_from(store.get("w").unwrap()).unwrap();
    assert!(tensor.copy_from_slice(&[2]).is_err());
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [1]);
}

#[test]
fn a_missing_key_and_a_timeout_are_told_apart() {
    let store = Arena::new().unwrap().store();
    assert!(matches!(store.get("w"), Err(Error::NotFound(_))));
    assert!(matches!(store.delete("w"), Err(Error::NotFound(_))));
    assert!(matches!(store.wait("w", 0, Some(Duration::ZERO)), Err(Error::Timeout(_))));
}

#[test]
fn one_thread_creates_after_another_has_failed() {
    let (store, calls) = (Arena::new().unwrap().store(), AtomicUsize::new(0));
    let make = || match calls.fetch_add(1, SeqCst) {
        0 => Err(Error::Invalid("the first try".into())),
        call => Ok(Value::Int(call as i64)),
    };
    let made: Vec<_> = thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| store.get_or_create("w", make)));
        threads.into_iter().filter_map(|it| i64::try_from(it.join().unwrap().ok()?).ok()).collect()
    });
    assert_eq!((made, calls.into_inner()), (vec![1; 3], 2));
}
