"""torch tensors of every kind."""

import pytest
import torch
from support import TIMEOUT, finish, run_python, start

import tensorferry as ferry

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = {it for it in vars(torch).values() if isinstance(it, torch.dtype)} - QUANTIZED

LAYOUTS = {
    "contiguous": lambda t: t,
    "channels-last": lambda t: t.permute(0, 3, 1, 2),
    "strided": lambda t: t[1:, ::2, 1],
    "expanded": lambda t: t[0, 0, 0].expand(3, 5),
    "0-d": lambda t: t[1, 1, 1, 1],
    "empty": lambda t: t[:, :0],
}


class Tagged(torch.Tensor):
    pass


def bits(tensor):
    carriers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(carriers.get(tensor.element_size(), tensor.dtype)).tolist()


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_every_dtype_and_layout_arrives_intact_then_travels_by_reference(ferried, dtype):
    raw = torch.arange(120 * dtype.itemsize) % (2 if dtype == torch.bool else 61)
    for name, layout in LAYOUTS.items():
        sent = layout(raw.to(torch.uint8).view(dtype).reshape(2, 3, 4, 5))
        first = ferried(sent)
        again = ferried(first, copy=False)
        for got in (first, again):
            assert (type(got), got.dtype, got.shape) == (torch.Tensor, dtype, sent.shape), name
            assert bits(got) == bits(sent), name
        assert (first.data_ptr() % 64, again.data_ptr()) == (0, first.data_ptr())


def test_channels_last_stays_so(ferried):
    sent = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert ferried(sent).stride() == sent.stride()


def test_conjugate_and_negative_views_keep_their_sign(ferried, arena):
    outside = torch.tensor([1 + 2j, 3 - 4j])
    for base, copy in ((outside, None), (ferry.share(outside, arena), False)):
        for sent in (base.conj(), base.conj().imag, base.conj()._neg_view()):
            assert ferried(sent, copy=copy).tolist() == sent.tolist()
    with pytest.raises(ValueError, match="resolve_neg"):
        ferry.from_dlpack(outside.conj().imag)


def test_requires_grad_survives_even_off_a_graph(ferried):
    leaf = torch.ones(2, requires_grad=True)
    for sent in (leaf, leaf * 2):
        received = ferried(sent)
        assert received.requires_grad and received.tolist() == sent.tolist()
        received.sum().backward()
        assert received.grad.tolist() == [1, 1]


def test_subclasses_and_attributes_survive(ferried):
    plain, frozen = torch.ones(2), torch.nn.Parameter(torch.ones(2), requires_grad=False)
    for sent in (plain, frozen, torch.nn.Parameter(torch.ones(2)), plain.as_subclass(Tagged)):
        sent.note = {"myself": sent}
        received = ferried(ferried(sent), copy=False)
        assert (type(received), received.requires_grad) == (type(sent), sent.requires_grad)
        assert received.note["myself"] is received and received.tolist() == [1, 1]


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_ride_in_the_arena(ferried, layout):
    dense, blocks = torch.eye(4), (2, 2) if layout.startswith("b") else None
    sparse = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    for sent in (sparse, torch.nn.Parameter(sparse)):
        received = ferried(ferried(sent), copy=False)
        assert (type(received), received.layout) == (type(sent), sent.layout)
        assert torch.equal(received.detach().to_dense(), dense)


def test_an_uncoalesced_tensor_stays_so(ferried):
    received = ferried(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)))
    assert not received.is_coalesced() and received.to_dense().tolist() == [3, 0]


def test_tensors_that_are_no_plain_buffer_still_arrive(ferried):
    values = torch.tensor([[0.5, 1.0], [1.5, 2.0]])
    quantized = torch.quantize_per_tensor(values, 0.5, 0, torch.qint8)
    assert torch.equal(ferried(quantized).dequantize(), values)
    assert ferried(values.to("meta")).is_meta
    assert torch.equal(ferried(values.to_mkldnn()).to_dense(), values)
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([values, values[:1]], layout=layout)
        assert [len(part) for part in ferried(nested).unbind()] == [2, 1]
    assert ferried(values.untyped_storage()).tolist() == values.untyped_storage().tolist()
    assert type(ferried(torch.nn.LazyLinear(2)).weight) is torch.nn.UninitializedParameter
    assert not quantized.is_shared() and not values.is_shared()


def test_a_module_keeps_its_tied_weights(ferried, arena):
    model = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    received = ferried(model)
    assert received[0].weight is received[1].weight
    assert torch.equal(received(torch.tensor([3])), model(torch.tensor([3])))
    state = ferried(model.state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert arena.stats().copied_bytes == 2 * 160


def test_a_tensor_in_torchs_shared_memory_stays_there_and_none_is_moved_there(ferried, arena):
    shared, private = torch.zeros(4).share_memory_(), torch.nn.Parameter(torch.zeros(4))
    address = private.data_ptr()
    received, _ = ferried((shared, private))
    shared += 1
    assert received.tolist() == [1] * 4 and arena.stats().copied_bytes == 16
    assert (private.is_shared(), private.data_ptr()) == (False, address)


def test_a_view_keeps_its_block_alive(ferried, arena):
    view = ferried(torch.arange(100))[90:]
    ferried(torch.zeros(100, dtype=torch.int64))
    assert view.tolist() == list(range(90, 100))
    del view
    assert arena.stats().live_bytes == 0


def add_one(tensors, done):
    with torch.no_grad():
        for tensor in tensors:
            (tensor.values() if tensor.is_sparse else tensor).add_(1)
    done.put(None)


def test_arena_tensors_stay_shared_as_process_arguments(method, arena, q):
    kinds = [torch.zeros(2), torch.nn.Parameter(torch.zeros(2)), torch.ones(2).to_sparse()]
    tensors = ferry.share(kinds, arena)
    address = tensors[0].data_ptr()
    finish(start(method, add_one, tensors, q))
    assert q.get(timeout=TIMEOUT) is None
    assert [tensor.detach().to_dense().tolist() for tensor in tensors] == [[1, 1], [1, 1], [2, 2]]
    assert tensors[0].data_ptr() == address


def test_a_torch_without_the_exchange_table_works_by_capsules():
    run_python("""
        import torch, tensorferry as ferry
        torch.Tensor.__dlpack_c_exchange_api__ = None
        for sent in (torch.rand(3, 4).t(), torch.ones(2, dtype=torch.bfloat16), torch.ones(0)):
            received = ferry.share(sent)
            assert torch.equal(received, sent) and received.stride() == sent.stride()
    """)


@pytest.mark.parametrize("shape", [(4, 1, 2, 2), (4, 3, 1, 1), (1, 3, 4, 4)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dimensions_of_length_1_keep_their_strides(shape, layout, ferried):
    """They decide which layout torch takes a tensor to have, and so which kernels it runs."""
    tensor = torch.empty(shape, memory_format=layout)
    assert ferried(tensor).stride() == ferry.share(tensor).stride() == tensor.stride()
