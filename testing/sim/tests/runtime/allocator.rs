//! The caching allocator.

use tensorferry::{DType, Device, Error, Result, Tensor};
use tensorferry_core::Storage;

use crate::rig::*;

const MIB: usize = 1 << 20;

fn bytes(device: Device, len: usize) -> Result<Tensor> {
    Tensor::empty(&[len], DType::UInt8, device)
}

#[test]
fn a_block_is_reused_on_its_stream_at_once_and_is_counted() {
    let rig = Rig::new();
    let _gate = rig.hold(&rig.device.default_stream());
    let first = bytes(rig.device, MIB).unwrap().data_ptr();
    let again = bytes(rig.device, MIB - 100).unwrap();
    assert_eq!((again.data_ptr(), rig.sim.calls("allocate")), (first, 1));
    drop(bytes(rig.device, 2 * MIB));
    let (stats, mib) = (rig.device.memory_stats(), MIB as u64);
    assert_eq!((stats.hits, stats.misses, stats.retries), (1, 2, 0));
    assert_eq!(
        (stats.allocated_bytes, stats.reserved_bytes, stats.peak_allocated_bytes),
        (mib, 3 * mib, 3 * mib)
    );
    assert_eq!(rig.second.memory_stats().reserved_bytes, 0);
}

/// Drops a tensor that a held stream will still write, then checks whether that write lands in the
/// next tensor of the default stream.
fn assert_not_reused_early(allocate: fn(&Rig, &tensorferry::Stream) -> Tensor) {
    for waits in [true, false] {
        let rig = Rig::new();
        let side = rig.stream();
        let (tensor, gate) = (allocate(&rig, &side), rig.hold(&side));
        rig.fill(&side, &tensor, OLD);
        rig.sim.skip_waits(!waits);
        drop(tensor);
        let next = bytes(rig.device, LEN).unwrap();
        rig.sim.skip_waits(false);
        next.copy_from_slice(&[NEW; LEN]).unwrap();
        drop(gate);
        side.synchronize().unwrap();
        assert_eq!(next.to_vec::<u8>().unwrap(), [if waits { NEW } else { OLD }; LEN]);
    }
}

#[test]
fn a_block_goes_to_another_stream_only_once_its_own_is_idle() {
    assert_not_reused_early(|rig, side| {
        let _guard = side.guard().unwrap();
        bytes(rig.device, LEN).unwrap()
    });
}

#[test]
fn a_block_is_not_reused_before_a_recorded_stream_has_passed() {
    assert_not_reused_early(|rig, side| {
        let tensor = bytes(rig.device, LEN).unwrap();
        tensor.record_stream(side);
        tensor
    });
}

#[test]
fn a_recorded_block_comes_back_unaided() {
    let rig = Rig::new();
    let (side, tensor) = (rig.stream(), bytes(rig.device, MIB).unwrap());
    let gate = rig.hold(&side);
    tensor.record_stream(&side);
    drop(tensor);
    assert_eq!(rig.device.memory_stats().allocated_bytes, MIB as u64);
    drop(gate);
    eventually(|| rig.device.memory_stats().allocated_bytes == 0);
}

#[test]
fn running_out_releases_cached_and_pending_blocks_and_tries_again() {
    let rig = Rig::with(|it| it.memory = 10 * MIB);
    let (side, pending) = (rig.stream(), bytes(rig.device, 4 * MIB).unwrap());
    drop(bytes(rig.device, 5 * MIB));
    let _gate = rig.sim.hold(0, side.raw(), SHORT_DELAY).unwrap();
    rig.fill(&side, &pending, NEW);
    pending.record_stream(&side);
    drop(pending);
    let all = bytes(rig.device, 10 * MIB).unwrap();
    assert_eq!(rig.device.memory_stats().retries, 1);
    let refused = bytes(rig.device, MIB);
    assert!(matches!(refused, Err(Error::OutOfMemory(_))));
    assert_fails(refused, &["1.0 MiB asked", "10.0 MiB"]);
    drop(all);
    rig.device.empty_cache().unwrap();
    assert_eq!((rig.device.memory_stats().reserved_bytes, rig.sim.calls("free")), (0, 3));
}

#[test]
fn impossible_sizes_are_errors_and_no_bytes_need_no_block() {
    let rig = Rig::new();
    for device in [Device::cpu(), rig.device] {
        assert_fails(bytes(device, isize::MAX as usize), &["out of memory"]);
        assert_fails(bytes(device, usize::MAX), &["overflows"]);
        assert_eq!(bytes(device, 0).unwrap().to_vec::<u8>().unwrap(), [0; 0]);
    }
    assert_eq!(rig.device.memory_stats().reserved_bytes, 0);
}

#[test]
fn a_large_staging_block_does_not_stay_pinned() {
    let rig = Rig::new();
    drop(Storage::allocate_pinned(rig.device, MIB).unwrap());
    assert_eq!(rig.sim.calls("unpin"), 0);
    drop(Storage::allocate_pinned(rig.device, 300 * MIB).unwrap());
    assert_eq!(rig.sim.calls("unpin"), 1);
}
