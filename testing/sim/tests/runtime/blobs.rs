//! Foreign memory.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tensorferry::vendor::Backend;
use tensorferry::{Abilities, Address, DType, Device, Result, Tensor, device_of};

use crate::rig::*;

/// Wraps `len` bytes, and counts the calls of the deleter.
fn wrap(at: Address, len: usize, device: Option<Device>) -> (Result<Tensor>, impl Fn() -> usize) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    let deleter = move || _ = counted.fetch_add(1, SeqCst);
    // SAFETY: the tests read only memory that is there, and never free it.
    let tensor = unsafe { Tensor::from_blob(at, &[len], DType::UInt8, None, device, deleter) };
    (tensor, move || calls.load(SeqCst))
}

#[test]
fn the_backends_are_asked_whose_pointer_it_is() {
    let (rig, host) = (Rig::new(), [NEW; LEN]);
    let address = rig.sim.allocate(1, LEN).unwrap();
    assert_eq!(device_of(address + LEN - 1).unwrap(), rig.second);
    let tensor = wrap(address, LEN, None).0.unwrap();
    assert_eq!((tensor.device(), tensor.data_ptr() as Address), (rig.second, address));
    let tensor = wrap(host.as_ptr() as Address, LEN, None).0.unwrap();
    assert_eq!((tensor.device(), tensor.to_vec().unwrap()), (Device::cpu(), host.to_vec()));
}

#[test]
fn a_backend_that_cannot_be_asked_is_believed() {
    let rig = Rig::able(Abilities::STREAMS);
    let address = rig.sim.allocate(1, LEN).unwrap();
    assert_eq!(wrap(address, LEN, Some(rig.second)).0.unwrap().device(), rig.second);
}

#[test]
fn a_wrong_device_or_range_is_refused_and_the_deleter_is_not_called() {
    let (rig, host) = (Rig::new(), [0u8; LEN]);
    let address = rig.sim.allocate(1, LEN).unwrap();
    let (first, second) = (rig.device.to_string(), rig.second.to_string());
    for (at, len, device, words) in [
        (address, LEN, Some(rig.device), [&*first, &*second]),
        (address, LEN, Some(Device::cpu()), ["cpu", &*second]),
        (host.as_ptr() as Address, LEN, Some(rig.device), ["cpu", &*first]),
        (address, LEN + 1, None, ["reaches outside", &*second]),
        (0, 1, None, ["cannot lie", "0x0"]),
        (usize::MAX, 2, None, ["cannot lie", "0xffff"]),
    ] {
        let (outcome, deletions) = wrap(at, len, device);
        assert_fails(outcome, &words);
        assert_eq!(deletions(), 0);
    }
}

#[test]
fn the_deleter_runs_once_after_the_last_view_in_any_order() {
    let rig = Rig::new();
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (tensor, deletions) = wrap(rig.sim.allocate(0, LEN).unwrap(), LEN, None);
        let tensor = tensor.unwrap();
        let mut views = [tensor.view(&[3], &[2], 9).unwrap(), tensor.clone(), tensor].map(Some);
        for index in order {
            assert_eq!(deletions(), 0);
            views[index] = None;
        }
        assert_eq!(deletions(), 1);
    }
}

#[test]
fn the_deleter_waits_for_every_recorded_stream_without_blocking_the_drop() {
    for waits in [true, false] {
        let rig = Rig::new();
        let (tensor, deletions) = wrap(rig.sim.allocate(0, LEN).unwrap(), LEN, None);
        let (tensor, streams) = (tensor.unwrap(), [rig.stream(), rig.second.default_stream()]);
        let gates = streams.each_ref().map(|stream| rig.hold(stream));
        streams.iter().for_each(|stream| tensor.record_stream(stream));
        rig.sim.skip_waits(!waits);
        drop(tensor);
        for gate in gates {
            std::thread::sleep(SHORT_DELAY);
            assert_eq!(deletions(), usize::from(!waits));
            drop(gate);
        }
        eventually(|| deletions() == 1);
    }
}

#[test]
fn the_deleter_runs_even_if_the_device_fails() {
    let rig = Rig::new();
    let (tensor, deletions) = wrap(rig.sim.allocate(0, LEN).unwrap(), LEN, None);
    let stream = rig.stream();
    let gate = rig.hold(&stream);
    rig.fail(&stream);
    tensor.unwrap().record_stream(&stream);
    drop(gate);
    eventually(|| deletions() == 1);
}
