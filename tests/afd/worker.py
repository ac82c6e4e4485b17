"""One engine, in this process: `python worker.py ARGUMENTS`, which are vLLM's, as JSON.

It takes a command on each line of its input, and answers each on a line that starts with "= ".
"""

import sqlite3  # noqa: F401 A conda Python's needs its own libstdc++, so it must come before torch.

# isort: split
import itertools
import json
import os
import select
import signal
import sys
import traceback

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.v1.executor import Executor

import moeroute


def answer(value):
    print("\n= " + json.dumps(value), flush=True)


def generate(llm, prompts, tokens):
    """For each prompt and each of its greedy tokens, all the log-probabilities."""
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        vllm.SamplingParams(
            max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, logprobs=-1
        ),
        use_tqdm=False,
    )
    return [
        [[step[token].logprob for token in sorted(step)] for step in each.outputs[0].logprobs]
        for each in outputs
    ]


def die_in_a_step(engine, number=signal.SIGKILL):
    """In the next eager one, at its second exchange."""

    def doom(owner, name):
        stock, calls = getattr(owner, name), itertools.count()
        setattr(
            owner,
            name,
            lambda *given, **named: (
                os.kill(os.getpid(), number) if next(calls) else stock(*given, **named)
            ),
        )

    doom(moeroute.Lane, "reply")
    doom(moeroute.Source, "submit")


def reload(executor):
    with set_current_vllm_config(executor.vllm_config):  # afd-plugin's fails without.
        executor.collective_rpc("reload_weights")


def fused_sums(executor):
    """How many layers have one."""
    layers = executor.vllm_config.compilation_config.static_forward_context.values()
    return sum("_maybe_apply_routed_scale_to_output" in vars(each) for each in layers)


def serve(engine, while_idle):
    answer("ready")
    while True:
        while not select.select([sys.stdin], [], [], 0.1)[0]:
            while_idle()
        if not (line := sys.stdin.readline()):
            return
        name, *arguments = json.loads(line)
        own = {f.__name__: f for f in (generate, die_in_a_step, reload, fused_sums)}.get(name)
        answer(own(engine, *arguments) if own else engine.collective_rpc(name)[0])


def main(arguments):
    role = arguments.get("additional_config", {}).get("afd", {}).get("role")
    if role and not torch.cuda.is_available():
        arguments["worker_cls"] = f"cpu_workers.{role.capitalize()}"
    if arguments.pop("on_another_node", False):
        from moeroute.vllm_plugin.afd import attention

        connect = attention.connect
        attention.connect = lambda address: connect(f"{address}.elsewhere")
    if role != "ffn":
        serve(vllm.LLM(**arguments), lambda: None)
        return
    # As afd-plugin's engine does, behind the HTTP server of `vllm serve`.
    config = vllm.EngineArgs(**arguments).create_engine_config()
    executor = Executor.get_class(config)(config)
    executor.collective_rpc("start_ffn_server_loop")
    try:
        serve(executor, lambda: executor.collective_rpc("raise_ffn_loop_error_if_any"))
    finally:
        executor.collective_rpc("stop_ffn_server_loop")


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except Exception as error:
        traceback.print_exc()
        answer({"error": str(error.__cause__ or error)})
    sys.stderr.flush()
    os._exit(0)  # vLLM's own exit takes long.
