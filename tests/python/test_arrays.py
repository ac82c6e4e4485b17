"""Arrays of every kind and layout, and bad arguments."""

import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import moeroute

LOGITS = np.random.default_rng(0).permuted(np.tile(np.arange(8, dtype=np.float32), (6, 1)), axis=1)
BEST = np.argsort(-LOGITS)[:, :2].tolist()


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        read_only,
        lambda x: x.astype(np.float16),
        lambda x: x.astype(ml_dtypes.bfloat16),
        lambda x: x.astype(">f4"),
        lambda x: np.pad(x, ((0, 0), (1, 2)), constant_values=99)[:, 1:-2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    ],
)
def test_numpy_arrays_come_back_as_numpy(router, convert):
    ids = router.topk_softmax(convert(LOGITS), topk=2).ids
    assert isinstance(ids, np.ndarray)
    assert ids.tolist() == BEST


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.half,
        torch.Tensor.requires_grad_,
        lambda x: x.T.contiguous().T,
        lambda x: torch.nn.functional.pad(x, (1, 2), value=99)[:, 1:-2],
    ],
)
def test_tensors_come_back_on_their_device(router, device, convert):
    ids = router.topk_softmax(convert(torch.tensor(LOGITS, device=device)), topk=2).ids
    assert ids.device.type == device
    assert ids.tolist() == BEST


def test_cupy_arrays_are_routed_on_cupys_stream(router, gpu):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    with cupy.cuda.Stream(non_blocking=True):
        slow = cupy.zeros((8192, 8192), cupy.float32)
        logits = cupy.asarray(LOGITS) + (slow @ slow)[:6, :8]
        ids = router.topk_softmax(cupy.asfortranarray(logits), topk=2).ids
        assert isinstance(ids, cupy.ndarray)
        assert ids.tolist() == BEST


def test_jax_arrays_are_routed_in_jaxs_order(router, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy", reason="needs JAX")
    slow = jnp.zeros((2048, 2048))
    logits = (jnp.asarray(LOGITS) + (slow @ slow)[:6, :8]).astype(jnp.bfloat16)
    first, second = (router.topk_softmax(each, topk=2).ids for each in (logits, -logits))
    assert isinstance(first, jnp.ndarray)
    assert (first + 0).tolist() == BEST
    assert (second + 0).tolist() == np.argsort(LOGITS)[:, :2].tolist()
    routes = router.route(moeroute.RouterConfig(num_experts=8, topk=2), logits[:0], block_size=4)
    assert (routes.ids.shape, routes.num_tokens_post_pad.tolist()) == ((0, 2), [0])


class Immutable:
    """The least that a library of the array API has. It is its own namespace."""

    def __init__(self, array):
        self.array, self.dtype = read_only(array), array.dtype
        self.__dlpack_device__ = self.array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return self

    def from_dlpack(self, source):
        return Immutable(np.from_dlpack(source))


def test_immutable_arrays_come_back_as_their_own_kind(router):
    assert router.topk_softmax(Immutable(LOGITS), topk=2).ids.array.tolist() == BEST


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "convert",
    [
        torch.nn.Parameter,
        lambda x: x.as_subclass(Subclass),
        lambda x: torch._neg_view(-x),
        lambda x: x.requires_grad_() * 1,
    ],
)
def test_tensors_that_are_not_plain_are_read_as_their_values(device, convert):
    logits = convert(torch.tensor(LOGITS, device=device))
    assert moeroute.local().topk_softmax(logits, topk=2).ids.tolist() == BEST


def test_a_call_keeps_neither_its_inputs_nor_its_outputs(device):
    logits = torch.tensor(LOGITS, device=device)
    ids = moeroute.local().topk_softmax(logits, topk=2).ids
    references = [weakref.ref(logits), weakref.ref(ids)]
    del logits, ids
    assert [reference() is None for reference in references] == [True, True]


def test_outputs_like_a_tensor_without_data_are_refused():
    like = torch.empty(1, device="meta")
    with pytest.raises(ValueError, match=r"out\.weights must be a dense tensor with data"):
        moeroute.local().balanced(num_tokens=2, num_experts=4, topk=1, ep_size=1, like=like)


def test_a_broadcast_row_and_an_empty_batch(router, device):
    logits = torch.tensor(LOGITS, device=device)
    assert router.topk_softmax(logits[:1].expand(3, 8), topk=2).ids.tolist() == BEST[:1] * 3
    routes = router.route(moeroute.RouterConfig(num_experts=8, topk=2), logits[:0], block_size=4)
    assert routes.ids.shape == (0, 2)
    assert routes.num_tokens_post_pad.tolist() == [0]


def test_out_takes_the_callers_own_arrays(router, device):
    ids = torch.empty(6, 2, dtype=torch.int64, device=device)
    logits = torch.tensor(LOGITS, device=device)
    assert router.topk_softmax(logits, topk=2, out={"ids": ids}).ids is ids
    assert ids.tolist() == BEST
    config = moeroute.RouterConfig(num_experts=8, topk=2)
    routes = router.route(config, -logits, block_size=4)
    assert router.route(config, logits, block_size=4, out=routes).ids is routes.ids
    assert routes.ids.tolist() == BEST


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"gating_output": LOGITS.tolist()},
            "gating_output must be an array with __dlpack__, got list",
        ),
        (
            {"gating_output": LOGITS.astype(np.float64)},
            "gating_output.dtype must be one of .* got 'float64'",
        ),
        ({"gating_output": LOGITS[None]}, "gating_output must have 1 or 2 dimensions, got 3"),
        (
            {"gating_output": torch.empty(2, 2, device="meta")},
            "gating_output must be a dense tensor with data",
        ),
        ({"topk": 9}, r"topk must be between 1 and the expert count \(8\), got 9"),
        ({"topk": 2.5}, "topk must be a 64-bit integer, got 2.5"),
        ({"topk": 2**70}, "topk must be a 64-bit integer"),
        ({"renormalize": "no"}, "renormalize must be True or False, got 'no'"),
        ({"renormalise": True}, "must be a field of TopkSoftmax, got 'renormalise'"),
        (
            {"out": (read_only(np.empty((6, 2), np.float32)),)},
            "out.weights must be a writable array",
        ),
        ({"out": (np.empty((2, 6), np.float32).T,)}, "out.weights must be row-major"),
    ],
)
def test_a_bad_argument_is_a_value_error(router, arguments, message):
    with pytest.raises(ValueError, match=message):
        router.topk_softmax(**{"gating_output": LOGITS, "topk": 2, **arguments})


def test_an_unreachable_server_is_a_connection_error(tmp_path):
    with pytest.raises(ConnectionError, match="server at unix:"):
        moeroute.connect(f"unix:{tmp_path}/s")


def test_an_embedded_server_needs_no_torch_and_ends_with_its_process(tmp_path):
    program = f"""
import sys, numpy, moeroute
server = moeroute.serve("unix:{tmp_path}/s", devices=["cpu"])
router = moeroute.connect(server.addresses[0])
print(router.topk_softmax(numpy.float32([[0, 1]]), topk=1).ids.item(), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"
    assert not list(tmp_path.iterdir())


def test_the_vllm_plugin_is_inert_and_needs_no_vllm():
    program = "import sys, moeroute.vllm_plugin as p; p.register();"
    program += "print({'vllm', 'torch'} & set(sys.modules), p.report())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set() {}\n"
