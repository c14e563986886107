import copy
import dataclasses
import os
import signal

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import ray
import torch
from support import MIB, eventually

import tensorferry as ferry
from tensorferry.ray import Parcel


@ray.remote(num_cpus=0)
class Hand:
    """Runs the functions that it is sent. What they leave in `kept` stays."""

    def __init__(self):
        self.kept = {}

    def run(self, function, *arguments):
        return function(self.kept, *arguments)


def run(hand, function, *arguments):
    return ray.get(hand.run.remote(function, *arguments))


def kill(hand):
    os.kill(run(hand, lambda _: os.getpid()), signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayActorError):
        run(hand, lambda _: None)


def live_bytes():
    return ferry.default_arena().stats().live_bytes


@pytest.fixture(scope="module")
def hands(nodes):
    return {place: Hand.options(**getattr(nodes, place)).remote() for place in ("near", "far")}


@pytest.fixture(params=["near", "far"])
def hand(request, hands):
    return hands[request.param]


@pytest.fixture(autouse=True)
def nothing_is_left(nodes, no_gc):
    yield
    eventually(lambda: live_bytes() == 0)


def test_every_kind_of_tensor_arrives_as_what_it_was(hand):
    @dataclasses.dataclass
    class OnlyTheDriverKnows:
        parts: dict

    def make():
        weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
        parts = {
            "strided": np.arange(24).reshape(4, 6)[::-1, 1::2],
            "bfloat16": np.arange(3).astype(ml_dtypes.bfloat16),
            "dates": np.array(["2020-02-29"], "datetime64[D]"),
            "objects": np.array(["a", None]),
            "empty": np.empty((0, 3)),
            "scalar": torch.tensor(2.5, dtype=torch.bfloat16),
            "image": torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
            "broadcast": torch.arange(3).expand(2, 3),
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "sparse": torch.eye(3).to_sparse(),
            "tied": [weight, weight],
            "arrow": pa.array([1, None, 3]).to_pandas(),
        }
        return OnlyTheDriverKnows(parts | {"ours": ferry.from_dlpack(np.arange(4))})

    def check(_, parcel):
        found, expected = parcel.open().parts, make().parts
        assert found.pop("ours").numpy().tolist() == [0, 1, 2, 3]
        assert found["tied"][0] is found["tied"][1]
        assert found["image"].is_contiguous(memory_format=torch.channels_last)
        return [name for name in found if repr(found[name]) == repr(expected[name])]

    assert run(hand, check, Parcel(make())) == [it for it in make().parts if it != "ours"]


def test_on_its_own_node_a_parcel_is_the_same_memory_and_elsewhere_it_is_not(hands):
    array = ferry.empty(MIB, "uint8").numpy()
    array[:] = 1
    copied = ferry.default_arena().stats().copied_bytes
    parcel = Parcel(array)
    for hand in hands.values():
        run(hand, lambda kept, parcel: kept.update(array=parcel.open()), parcel)
    array[-1] = 2
    seen = {at: run(it, lambda kept: int(kept.pop("array")[-1])) for at, it in hands.items()}
    assert seen == {"near": 2, "far": 1}
    assert ferry.default_arena().stats().copied_bytes == copied


def test_an_ordinary_tensor_is_copied_once_however_often_it_is_sent(hand):
    tensor, copied = torch.ones(MIB, dtype=torch.uint8), ferry.default_arena().stats().copied_bytes
    parcel = Parcel(tensor)
    tensor.zero_()
    assert [run(hand, lambda _, it: int(it.open().sum()), parcel) for _ in range(3)] == [MIB] * 3
    assert ferry.default_arena().stats().copied_bytes - copied == MIB


def test_a_receiver_cannot_change_what_others_open(hand):
    def scribble(_, parcel):
        array, tensor = parcel.open()
        tensor += 1
        return array.flags.writeable, float(tensor[0]), float(parcel.open()[1][0])

    parcel = Parcel((np.zeros(4), torch.zeros(4)))
    assert run(hand, scribble, parcel) == (False, 1, 0)
    assert parcel.open()[1].tolist() == [0] * 4


def test_memory_is_freed_with_the_last_holder_and_no_sooner(hands):
    near, far = hands.values()
    run(near, lambda kept, it: kept.update(parcel=it), Parcel(np.full(MIB, 7, np.uint8)))
    forward = lambda kept, to: run(to, lambda kept, it: kept.update(parcel=it), kept.pop("parcel"))  # noqa: E731
    run(near, forward, far)
    # Many more come and go, so the owner has heard of everything that it will hear of.
    for number in range(100):
        assert run(near, lambda _, it: int(it.open()[0]), Parcel(np.full(MIB, number))) == number
    eventually(lambda: live_bytes() == MIB)
    assert run(far, lambda kept: int(kept.pop("parcel").open().sum())) == 7 * MIB


def test_a_holder_that_is_killed_lets_go(nodes):
    holder = Hand.options(**nodes.near).remote()
    run(holder, lambda kept, it: kept.update(parcel=it, array=it.open()), Parcel(np.ones(MIB)))
    assert live_bytes() == 8 * MIB
    kill(holder)


def test_a_parcel_outlives_its_maker(nodes, hands):
    maker = Hand.options(**nodes.near).remote()
    parcel = run(maker, lambda _: Parcel(np.arange(MIB)))
    eventually(lambda: run(maker, lambda _: True))
    kill(maker)
    for hand in hands.values():
        assert run(hand, lambda _, it: int(it.open()[-1]), parcel) == MIB - 1


def test_references_handles_and_parcels_may_be_inside(hand):
    def open_all(_, parcel):
        reference, inner, handle, array = parcel.open()
        return ray.get(reference), inner.open().tolist(), handle._actor_id, array.tolist()

    parcel = Parcel([ray.put("kept"), Parcel(np.arange(2)), hand, np.arange(3)])
    assert run(hand, open_all, ray.put(parcel)) == ("kept", [0, 1], hand._actor_id, [0, 1, 2])
    assert copy.deepcopy(parcel).open()[3].tolist() == [0, 1, 2]


def test_a_process_that_may_not_join_the_arena_fetches(hands):
    def open_as_another_user(_, parcel):
        from unittest import mock

        from tensorferry._errors import DeniedError

        with mock.patch("tensorferry.ray._parcel._arena", side_effect=DeniedError) as join:
            return parcel.open().tolist(), join.call_count

    assert run(hands["near"], open_as_another_user, Parcel(np.arange(3))) == ([0, 1, 2], 1)


def test_an_object_with_no_tensor_or_no_pickle(hand):
    assert run(hand, lambda _, it: it.open(), Parcel({"only": "text"})) == {"only": "text"}
    with pytest.raises(TypeError, match="generator"):
        Parcel([np.ones(3), (it for it in "ab")])


def test_a_device_tensor_stays_on_a_device_whichever_one_the_receiver_has(nodes):
    def on_gpus(count):
        return Hand.options(**nodes.near, num_gpus=count).remote()

    def read(_, parcel):
        tensor = parcel.open()
        return str(tensor.device), tensor.to("cpu").numpy().tolist()

    maker, other = on_gpus(1), on_gpus(1)
    parcel = run(maker, lambda _: Parcel(ferry.from_dlpack(np.arange(3)).to("cuda")))
    assert [run(it, read, parcel) for it in (maker, other)] == [("cuda:0", [0, 1, 2])] * 2
    with pytest.raises(ferry.DeviceError, match="cuda"):
        parcel.open()


def test_parcels_go_on_after_their_owner_is_killed(nodes, hands):
    from tensorferry.ray._tokens import Location, token_pool

    run(hands["far"], lambda kept, it: kept.update(parcel=it), Parcel(np.ones(MIB)))
    ray.kill(Location.here().existing_owner())
    eventually(token_pool()._batch.expired.done)
    assert run(hands["far"], lambda _, it: it.open().tolist(), Parcel(np.arange(2))) == [0, 1]
    with pytest.raises(ferry.PeerDiedError, match="lost"):
        run(hands["far"], lambda kept: kept.pop("parcel").open())


def test_a_parcel_whose_node_died_says_so(nodes, hands):
    parcel = run(hands["far"], lambda _: Parcel(np.arange(3)))
    assert parcel.open().tolist() == [0, 1, 2]
    nodes.kill_far()
    with pytest.raises(ferry.PeerDiedError, match="lost"):
        parcel.open()
