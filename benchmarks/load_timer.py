"""The subprocess of `make bench ONLY=loading`, which times ComfyUI's import of the pack."""

import asyncio
import logging
import sys
import time
from pathlib import Path

import folder_paths
import nodes as stock


async def measure_load_time(base_directory: Path) -> None:
    """Load the stock nodes, then print the wall and CPU seconds taken to load `base_directory`/pack."""
    logging.disable()  # some stock nodes log errors when there is no server
    await stock.init_builtin_extra_nodes()
    logging.disable(logging.NOTSET)
    (base_directory / "input").mkdir(exist_ok=True)
    folder_paths.set_input_directory(str(base_directory / "input"))
    folder_paths.set_user_directory(str(base_directory / "user"))
    sys.dont_write_bytecode = False
    start_time, cpu_start_time = time.perf_counter(), time.process_time()
    if not await stock.load_custom_node(str(base_directory / "pack")):
        sys.exit(f"ComfyUI failed to load {base_directory / 'pack'}. See its traceback above.")
    print(time.perf_counter() - start_time, time.process_time() - cpu_start_time)


if __name__ == "__main__":
    asyncio.run(measure_load_time(Path(sys.argv[1])))
