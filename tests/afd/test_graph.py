"""An attention worker's operators, with an FFN worker's lane in the same process."""

import importlib.util
import tempfile

import pytest
import torch
from deployment import HAS_GPU

import moeroute
from moeroute.vllm_plugin.afd.rendezvous import HOST

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("vllm") is None, reason="needs vLLM, which is not installed"
)
DEVICE = torch.device("cuda:0" if HAS_GPU else "cpu")
ROWS, HIDDEN, LAYERS = 2, 64, 3


@pytest.fixture
def step():
    """Doubles hidden states in each layer."""
    from moeroute.vllm_plugin.afd.attention import Attention

    def run(hidden_states):
        end.step += 1
        for layer in range(LAYERS):
            torch.ops.moeroute_afd.send(hidden_states, None, layer)
            lane.expect(None, [ROWS], step=end.step, layer=layer)
            lane.reply(lane.wait().hidden_states * 2)
            torch.ops.moeroute_afd.receive(hidden_states)
        hidden_states.neg_()  # The last layer's branches join here.

    sizes = {"max_tokens": ROWS, "hidden_size": HIDDEN, "hidden_dtype": torch.float32}
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,  # A socket's path must be short.
        moeroute.serve(address := f"unix:{folder}/s"),
        moeroute.connect(address) as router,
        router.lane([], sources=1, device=DEVICE, **sizes) as lane,
    ):
        offer = {"server": address, "tickets": [[lane.ticket(0)]], "takes_logits": []}
        Attention.current = end = Attention(HOST, offer, 0, DEVICE)
        yield run
        Attention.current = None
        end.close()


def test_a_step_gets_each_layers_output(step):
    hidden_states = torch.ones(ROWS, HIDDEN, device=DEVICE)
    step(hidden_states)
    assert hidden_states.unique().tolist() == [-8]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU: the host has no graphs")
def test_a_graph_forks_once_in_each_layer(step):
    from cuda.bindings import runtime

    hidden_states = torch.ones(ROWS, HIDDEN, device=DEVICE)
    step(hidden_states)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step(hidden_states)
    nodes = runtime.cudaGraphGetNodes(graph.raw_cuda_graph())[-1]
    edges = runtime.cudaGraphGetEdges(graph.raw_cuda_graph())[-1]
    # Those of a tree, one for each join, and those between the side stream's own kernels.
    assert edges == (nodes - 1) + LAYERS + (LAYERS - 1)
    for _ in range(2):
        graph.replay()
    assert hidden_states.unique().tolist() == [-512]
