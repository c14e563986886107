//! Copies between any two devices.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tensorferry::{Abilities, DType, Device, Tensor};

use crate::rig::*;

const ELEMENTS: usize = 16_000;

/// How one dimension lies: its place in the order, its step, and whether it runs backwards.
type Axis = (u8, isize, bool);

fn axes(least_step: isize) -> impl Strategy<Value = [Axis; 3]> {
    let step = prop_oneof![3 => Just(1), 1 => least_step..3];
    prop::array::uniform3((0..3u8, step, prop::bool::weighted(0.2)))
}

fn view(whole: &Tensor, shape: &[usize], axes: [Axis; 3]) -> Tensor {
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.sort_by_key(|&dim| axes[dim].0);
    let (mut strides, mut reach, mut offset) = (vec![0; shape.len()], 1, 3);
    for dim in order {
        let ((_, step, is_reversed), len) = (axes[dim], shape[dim].max(1) as isize);
        strides[dim] = if is_reversed { -reach * step } else { reach * step };
        offset += if is_reversed { reach * step * (len - 1) } else { 0 };
        reach *= (step * len).max(1);
    }
    whole.view(shape, &strides, offset).unwrap()
}

#[test]
fn any_layouts_on_any_two_devices_give_what_the_host_gives() {
    let rigs = [Abilities::all(), Abilities::STREAMS, Abilities::empty()].map(Rig::able);
    let devices: Vec<_> =
        rigs.iter().flat_map(|it| [it.device, it.second]).chain([Device::cpu()]).collect();
    let device = || prop::sample::select(devices.clone());
    let cases = (device(), device(), prop::collection::vec(0..13usize, 0..4), axes(1), axes(0));
    let config = Config { cases: 1000, rng_seed: RngSeed::Fixed(3), ..Config::default() };
    let counting = |from: u16| Tensor::from_vec((from..).take(ELEMENTS).collect(), &[ELEMENTS]);
    let outcome = TestRunner::new(Config { failure_persistence: None, ..config }).run(
        &cases,
        |(to, from, shape, written, read)| {
            let [actual, expected] = [(to, from), (Device::cpu(), Device::cpu())].map(|it| {
                let (target, source) = (counting(0)?.to(it.0)?, counting(20_000)?.to(it.1)?);
                view(&target, &shape, written).copy_from(&view(&source, &shape, read))?;
                target.to_vec::<u16>()
            });
            prop_assert!(actual? == expected?);
            Ok(())
        },
    );
    outcome.unwrap();
}

#[test]
fn a_transposed_copy_takes_a_few_calls_on_any_route() {
    let rig = Rig::new();
    let host = Tensor::from_vec((0..10_000u32).collect(), &[100, 100]).unwrap();
    let transposed = |it: &Tensor| it.view(&[100, 100], &[1, 100], 0).unwrap();
    for device in [Device::cpu(), rig.device, rig.second] {
        let (source, before) = (transposed(&host.to(rig.device).unwrap()), rig.sim.calls("copy"));
        let (copy, _) = snapshot(&source, device).unwrap();
        assert!(rig.sim.calls("copy") - before <= 3);
        assert_eq!(copy.to_vec::<u32>().unwrap(), transposed(&host).to_vec::<u32>().unwrap());
    }
}

#[test]
fn a_copy_to_any_other_device_waits_for_its_source() {
    for abilities in [Abilities::all(), Abilities::STREAMS] {
        let targets: [fn(&Rig) -> Device; 4] = [
            |_| Device::cpu(),
            |rig| rig.second,
            |_| Rig::new().device,
            |_| Rig::able(Abilities::empty()).device,
        ];
        for target in targets {
            assert_ordered(abilities, |Race { rig, tensor, writer }| {
                let _guard = writer.guard()?;
                snapshot(tensor, target(rig))
            });
        }
    }
}

#[test]
fn a_later_write_to_the_source_does_not_overtake_a_peers_copy() {
    for waits in [true, false] {
        let rig = Rig::new();
        let (source, target) = (filled(rig.device, OLD), filled(rig.second, 0));
        let gate = rig.hold(&rig.second.default_stream());
        rig.sim.skip_waits(!waits);
        target.copy_from(&source).unwrap();
        rig.sim.skip_waits(false);
        rig.fill(&rig.device.default_stream(), &source, NEW);
        if waits {
            std::thread::sleep(SHORT_DELAY)
        } else {
            rig.device.synchronize().unwrap()
        }
        drop(gate);
        assert_eq!(target.to_vec::<u8>().unwrap(), [if waits { OLD } else { NEW }; LEN]);
    }
}

#[test]
fn an_asynchronous_copy_does_not_block_and_its_source_may_be_dropped() {
    let (rig, other) = (Rig::new(), Rig::new());
    for device in [Device::cpu(), rig.device, rig.second, other.device] {
        let (source, target) = (filled(rig.device, NEW), filled(device, OLD));
        let stream = rig.stream();
        let (gate, guard) = (rig.hold(&stream), stream.guard().unwrap());
        target.copy_from_async(&source).unwrap();
        assert!(!stream.query().unwrap());
        drop((source, guard));
        let _successor = filled(rig.device, 0);
        drop(gate);
        stream.synchronize().unwrap();
        assert_eq!(target.to_vec::<u8>().unwrap(), [NEW; LEN]);
    }
}

#[test]
fn a_copy_from_a_device_that_fails_meanwhile_is_never_read_as_data() {
    let targets: [fn(&Rig) -> Device; 2] = [|rig| rig.second, |_| Rig::new().device];
    for target in targets {
        let rig = Rig::new();
        let (source, stream) = (filled(rig.device, OLD), rig.device.default_stream());
        let gate = rig.hold(&stream);
        rig.fail(&stream);
        let copy = source.to(target(&rig)).unwrap();
        drop(gate);
        assert_fails(copy.to_vec::<u8>(), &["a kernel went wrong"]);
    }
}

#[test]
fn copies_that_make_no_sense_are_refused() {
    let device = Rig::new().device;
    let (tensor, other) = (filled(device, OLD), filled(device, NEW));
    let part = |offset| tensor.view(&[10], &[1], offset).unwrap();
    assert_fails(part(0).copy_from(&other), &["[10]", "[256]"]);
    assert_fails(part(0).copy_from(&part(9)), &["overlap"]);
    assert_fails(tensor.clone().with_read_only(true).copy_from(&other), &["read-only"]);
    let signed = Tensor::empty(&[LEN], DType::Int8, device).unwrap();
    assert_fails(tensor.copy_from(&signed), &["int8", "uint8"]);
    assert_eq!(tensor.to_vec::<u8>().unwrap(), [OLD; LEN]);
}
