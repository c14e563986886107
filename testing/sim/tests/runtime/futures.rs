//! Futures.

use std::sync::{Arc, mpsc};
use std::thread;

use tensorferry::{Abilities, Device, Error, Future, Result, Tensor, collect_all, wait_all};

use crate::rig::*;

type Nested = Future<Vec<Option<Tensor>>>;

/// A future that was completed while the writer's stream is current.
fn completed(Race { tensor, writer, .. }: &Race) -> Result<Nested> {
    let (future, _guard) = (Future::new(), writer.guard()?);
    future.set_result(vec![None, Some(tensor.clone())]).map(|()| future)
}

#[test]
fn a_future_completes_once_and_keeps_its_errors_type() {
    let future = Future::<u32>::new();
    assert_fails(future.value(), &["not done"]);
    assert!(matches!(future.wait_timeout(SHORT_DELAY), Err(Error::Timeout(_))));
    future.set_error(Error::PeerDied("gone".into())).unwrap();
    assert_fails(future.set_result(1), &["already"]);
    assert!(future.done() && matches!(future.wait(), Err(Error::PeerDied(_))));
}

#[test]
fn another_thread_wakes_whoever_waits_or_awaits() {
    let future = Future::<u32>::new();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| *future.wait_timeout(TIMEOUT).unwrap());
        let awaiting = scope.spawn(|| block_on(async { future.clone().await }).unwrap());
        thread::sleep(SHORT_DELAY);
        future.set_result(5).unwrap();
        assert_eq!((waiting.join().unwrap(), awaiting.join().unwrap()), (5, 5));
    });
}

#[test]
fn waiting_and_awaiting_order_the_callers_stream() {
    let ways: [fn(Nested) -> Result<()>; 3] = [
        |future| future.wait().map(drop),
        |future| block_on(future).map(drop),
        |future| wait_all(&[future]).map(drop),
    ];
    for wait in ways {
        assert_ordered(Abilities::all(), |race| {
            wait(completed(race)?)?;
            snapshot(&race.tensor, race.rig.device)
        });
    }
}

#[test]
fn a_callback_is_ordered_and_so_is_whoever_waits_for_its_result() {
    assert_ordered(Abilities::all(), |race| {
        let (device, (report, reports)) = (race.rig.device, mpsc::channel());
        let child = completed(race)?.then(move |it| {
            let (copy, stream) = snapshot(it.value()?[1].as_ref().unwrap(), device)?;
            report.send(stream).unwrap();
            Ok(copy)
        });
        let (fresh, copy) = (reports.recv().unwrap(), child.wait()?.clone());
        assert!(fresh != race.writer && fresh != device.current_stream());
        Ok((copy, fresh))
    });
    assert_ordered(Abilities::all(), |race| {
        let (parent, device) = (Future::<()>::with_devices(&[race.rig.device])?, race.rig.device);
        let (tensor, writer) = (race.tensor.clone(), race.writer.clone());
        let child =
            parent.then(move |_| device.current_stream().wait_stream(&writer).map(|()| tensor));
        parent.set_result(())?;
        snapshot(child.wait()?, device)
    });
}

#[test]
fn wait_does_not_block_on_the_device_and_value_orders_nothing() {
    let rig = Rig::new();
    let race = Race { tensor: filled(rig.device, OLD), writer: rig.stream(), rig };
    let _gate = race.rig.hold(&race.writer);
    let (future, reader) = (completed(&race).unwrap(), race.rig.device.current_stream());
    assert!(future.done() && future.value().is_ok() && reader.query().unwrap());
    future.wait().unwrap();
    assert!(!reader.query().unwrap());
}

#[test]
fn waiting_records_the_tensors_on_the_callers_stream() {
    for waits in [true, false] {
        let (rig, future) = (Rig::new(), Future::new());
        future.set_result(filled(rig.device, OLD)).unwrap();
        let reader = rig.stream();
        let (_gate, _guard) = (rig.hold(&reader), reader.guard().unwrap());
        if waits { future.wait() } else { future.value() }.unwrap();
        drop(future);
        assert_eq!(rig.device.memory_stats().allocated_bytes > 0, waits);
    }
}

#[test]
fn a_device_outside_the_list_is_an_error_for_the_future_and_its_children() {
    let Rig { device, second, .. } = Rig::new();
    let [first, other] = [(); 2].map(|()| Future::with_devices(&[device]).unwrap());
    let child = other.then(move |_| Ok(filled(second, OLD)));
    first.set_result(filled(second, OLD)).unwrap();
    other.set_result(filled(Device::cpu(), OLD)).unwrap();
    other.wait().unwrap();
    for future in [first, child] {
        assert_fails(future.wait(), &[&device.to_string(), &second.to_string()]);
    }
    assert_fails(Future::<()>::with_devices(&[device, Rig::new().device]), &["one type"]);
}

#[test]
fn callbacks_run_in_order_past_panics_and_errors() {
    let (future, (report, reports)) = (Future::<u32>::new(), mpsc::channel());
    let add = |number: u32| {
        let report = report.clone();
        future.add_done_callback(move |_| report.send(number).unwrap());
    };
    add(0);
    future.add_done_callback(|_| panic!("on purpose"));
    let panicked = future.then::<()>(|_| panic!("on purpose"));
    let recovered = future.then(|it| Ok(it.value().is_err()));
    add(1);
    future.set_error(Error::Interrupted).unwrap();
    add(2);
    assert_eq!(reports.try_iter().collect::<Vec<_>>(), [0, 1, 2]);
    assert_fails(panicked.wait(), &["panicked", "on purpose"]);
    assert!(recovered.wait().unwrap());
}

#[test]
fn a_chain_of_100_000_fits_a_small_stack_whether_completed_or_dropped() {
    let work = || {
        for completes in [true, false] {
            let (first, witness) = (Future::<u32>::new(), Arc::new(()));
            let last = (0..100_000).fold(first.clone(), |future, _| {
                let witness = witness.clone();
                future.then(move |it| it.value().map(|it| it + 1).inspect(|_| drop(witness)))
            });
            if completes {
                first.set_result(0).unwrap();
                assert_eq!(*last.value().unwrap(), 100_000);
            }
            drop(first);
            assert_eq!(Arc::strong_count(&witness), 1);
        }
    };
    thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn collecting_waits_for_all_and_keeps_their_order() {
    let futures = [(); 3].map(|()| Future::<u32>::new());
    let all = collect_all(&futures);
    futures[2].set_result(2).unwrap();
    futures[0].set_error(Error::Interrupted).unwrap();
    assert!(!all.done());
    futures[1].set_result(1).unwrap();
    let values: Vec<_> = all.wait().unwrap().iter().map(|it| it.value().ok().copied()).collect();
    assert_eq!(values, [None, Some(1), Some(2)]);
    assert!(matches!(wait_all(&futures), Err(Error::Interrupted)));
    assert_eq!(wait_all(&futures[1..]).unwrap(), [&1, &2]);
    assert!(collect_all::<u32>(&[]).wait().unwrap().is_empty());
}

#[test]
fn collecting_futures_that_never_complete_leaks_nothing() {
    let (future, witness) = (Future::<u32>::new(), Arc::new(()));
    let kept = witness.clone();
    collect_all(&[future]).add_done_callback(|_| drop(kept));
    assert_eq!(Arc::strong_count(&witness), 1);
}
