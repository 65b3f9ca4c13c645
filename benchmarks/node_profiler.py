"""A custom-node module for the benchmark server that logs each node's total time and its time in networks."""

import json
import time
from pathlib import Path
from typing import Any

import execution
import torch

NODE_CLASS_MAPPINGS: dict[str, type] = {}


class NetworkTimer:
    """Accumulates the time in outermost forward passes and in backward passes."""

    def __init__(self) -> None:
        self.depth, self.seconds = 0, 0.0

    def start_interval(self, *_: object) -> None:
        self.seconds -= time.perf_counter() * (self.depth == 0)
        self.depth += 1

    def stop_interval(self, *_: object) -> None:
        self.depth -= 1
        self.seconds += time.perf_counter() * (self.depth == 0)


def profile_backward(*args: Any, **kwargs: Any) -> None:
    NETWORK_TIMER.start_interval()
    original_backward(*args, **kwargs)
    NETWORK_TIMER.stop_interval()


async def profile_node(prompt_id: str, node_id: str, node: object, *args: Any, **kwargs: Any) -> Any:
    start_time, initial_network_seconds = time.perf_counter(), NETWORK_TIMER.seconds
    result = await original_get_output_data(prompt_id, node_id, node, *args, **kwargs)
    with Path("node-times.jsonl").open("a") as log:
        print(
            json.dumps([node_id, time.perf_counter() - start_time, NETWORK_TIMER.seconds - initial_network_seconds]),
            file=log,
        )
    return result


NETWORK_TIMER = NetworkTimer()
original_backward, original_get_output_data = torch.autograd.backward, execution.get_output_data
torch.nn.modules.module.register_module_forward_pre_hook(NETWORK_TIMER.start_interval)
torch.nn.modules.module.register_module_forward_hook(NETWORK_TIMER.stop_interval, always_call=True)
torch.autograd.backward, execution.get_output_data = profile_backward, profile_node
