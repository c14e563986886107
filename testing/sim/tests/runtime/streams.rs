//! Streams and events.

use std::sync::{Arc, mpsc};

use tensorferry::{Abilities, Device, Event, Result, Stream};

use crate::rig::{Race, Rig, SHORT_DELAY, assert_fails, assert_ordered, snapshot};

#[test]
fn every_kind_of_wait_orders_a_later_read() {
    let ways: [fn(&Stream, &Stream) -> Result<()>; 5] = [
        |reader, writer| reader.wait_stream(writer),
        |reader, writer| reader.wait_event(&writer.record_event()?),
        |_, writer| writer.synchronize(),
        |_, writer| writer.record_event()?.synchronize(),
        |_, writer| writer.device().synchronize(),
    ];
    for wait in ways {
        assert_ordered(Abilities::all(), |Race { rig, tensor, writer }| {
            let _reader = rig.stream().guard()?;
            wait(&rig.device.current_stream(), writer)?;
            snapshot(tensor, rig.device)
        });
    }
}

#[test]
fn a_stream_waits_for_another_device_or_backend_without_blocking_the_host() {
    let (rig, other) = (Rig::new(), Rig::new());
    for device in [rig.device, rig.second, other.device] {
        let (slow, waiting) = (rig.stream(), Stream::new(device).unwrap());
        let (gate, (report, reports)) = (rig.hold(&slow), mpsc::channel());
        waiting.wait_stream(&slow).unwrap();
        waiting.launch_callback(move |outcome| report.send(outcome).unwrap()).unwrap();
        assert!(reports.recv_timeout(SHORT_DELAY).is_err() && !waiting.query().unwrap());
        drop(gate);
        reports.recv().unwrap().unwrap();
    }
}

#[test]
fn an_event_stands_for_the_work_before_its_last_record() {
    let rig = Rig::new();
    let (stream, event) = (rig.stream(), Event::new(rig.device).unwrap());
    assert!(event.query().unwrap());
    event.record(&stream).unwrap();
    let gate = rig.hold(&stream);
    event.synchronize().unwrap();
    event.record(&stream).unwrap();
    assert!(!event.query().unwrap());
    drop(gate);
    event.synchronize().unwrap();
    assert!(event.query().unwrap());
    assert_fails(event.record(&rig.second.default_stream()), &["cannot record"]);
}

#[test]
fn only_finished_events_that_were_made_for_it_are_timed() {
    let rig = Rig::new();
    let (stream, [start, end]) = (rig.stream(), [rig.device; 2].map(Event::with_timing));
    let (start, end) = (start.unwrap(), end.unwrap());
    assert_fails(start.elapsed_time(&end), &["not recorded"]);
    start.record(&stream).unwrap();
    start.synchronize().unwrap();
    let gate = rig.hold(&stream);
    end.record(&stream).unwrap();
    assert_fails(start.elapsed_time(&end), &["not finished"]);
    std::thread::sleep(SHORT_DELAY);
    drop(gate);
    end.synchronize().unwrap();
    assert!(start.elapsed_time(&end).unwrap() >= 20.0);
    assert_fails(start.elapsed_time(&stream.record_event().unwrap()), &["not made for timing"]);
    assert_fails(start.elapsed_time(&Event::with_timing(Device::cpu()).unwrap()), &["two devices"]);
    assert_fails(Event::with_timing(Rig::able(Abilities::STREAMS).device), &["cannot time"]);
}

#[test]
fn a_wrapped_stream_is_the_same_stream_and_keeps_its_owner() {
    let (rig, owner) = (Rig::new(), Arc::new(()));
    let theirs = rig.stream();
    // SAFETY: `theirs` outlives the wrapper.
    let wrapped = unsafe { Stream::from_raw(rig.device, theirs.raw(), owner.clone()) };
    let _gate = rig.hold(&theirs);
    assert!(wrapped == theirs && !wrapped.query().unwrap());
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(wrapped);
    assert_eq!(Arc::strong_count(&owner), 1);
    assert!(!theirs.query().unwrap());
}

#[test]
fn a_failure_reaches_callbacks_and_whoever_waits_but_a_panic_reaches_nobody() {
    let rig = Rig::new();
    let (stream, (report, reports)) = (rig.stream(), mpsc::channel());
    stream.launch_callback(|_| panic!("on purpose")).unwrap();
    stream.synchronize().unwrap();
    rig.fail(&stream);
    stream.launch_callback(move |outcome| report.send(outcome).unwrap()).unwrap();
    assert_fails(reports.recv().unwrap(), &["a kernel went wrong"]);
    assert_fails(stream.synchronize(), &["a kernel went wrong"]);
}
