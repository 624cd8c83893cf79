"""An SGLang engine with graphs, which generates before and after the work that the argument names.

With `release` it gives up its memory through torch_memory_saver. With `update` it takes new weights
from this process, as from a trainer on the same GPU.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

# SGLang reads some of these as it is imported.
os.environ |= {
    "FLASHINFER_NO_DOWNLOAD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_MEMORY_SAVER_CUDA_GRAPH": str(int(sys.argv[1] == "release")),
    # This would compile kernels that the model does not need.
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
}

import card
import serving
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler import Scheduler, run_scheduler_process

SETTINGS = {
    "skip_tokenizer_init": True,
    "context_length": serving.CONTEXT_TOKENS,
    "max_running_requests": serving.PROMPTS,
    "max_total_tokens": serving.CACHE_TOKENS,
    "disable_radix_cache": True,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "cuda_graph_max_bs_decode": serving.PROMPTS,
    "cuda_graph_max_bs_prefill": 256,
    "random_seed": 0,
    "log_level": "info",
    # No socket is opened on this port. Without one, SGLang binds every interface to find one.
    "nccl_port": 1,
}
SAVER_SETTINGS = {
    "enable_memory_saver": True,
    "enable_weights_cpu_backup": True,
    # SGLang cannot release these graphs' memory, and refuses to start with them.
    "disable_prefill_cuda_graph": True,
}


def run_scheduler(*arguments: object) -> None:
    """This runs in the engine's process. A remote call there returns nothing, hence the file."""
    probe = serving.Probe()
    Scheduler.write_probe = lambda _, path: Path(path).write_text(json.dumps(probe.read()))
    run_scheduler_process(*arguments)


class ProbedEngine(Engine):
    run_scheduler_process_func = staticmethod(run_scheduler)


def generate(engine: Engine) -> list[list[int]]:
    greedy = {"temperature": 0, "max_new_tokens": serving.REPLY_TOKENS, "ignore_eos": True}
    replies = []
    for batch in serving.batches():
        replies += engine.generate(input_ids=batch, sampling_params=greedy)
        # The scheduler runs a step ahead of its replies, and must be idle to release its memory.
        while not engine.flush_cache().success:
            pass
    return [reply["output_ids"] for reply in replies]


def release(engine: Engine) -> tuple[dict[str, object], dict[str, object]]:
    def resume() -> None:
        engine.resume_memory_occupation(["weights"])
        engine.resume_memory_occupation(["kv_cache", "cuda_graph"])

    tokens_after, freed = [], []
    for _ in range(5):
        freed.append(card.freed_by(engine.release_memory_occupation, resume))
        tokens_after.append(generate(engine))
    return {"tokens_after": tokens_after}, {"freed_bytes": median(freed)}


def update(engine: Engine) -> tuple[dict[str, object], dict[str, object]]:
    """Sends other weights and the first ones in turn, as CUDA tensors."""
    tokens = []
    for seed in (1, 0, 1, 0):
        weights = [(name, weight.cuda()) for name, weight in serving.weights(seed).items()]
        succeeded, message = engine.update_weights_from_tensor(weights)
        assert succeeded, message
        tokens.append(generate(engine))
    return {"tokens_after": tokens[1::2], "tokens_of_others": tokens[::2]}, {}


def main(model: str, mode: str) -> None:
    serving.save_model(model)
    card.show_children_the_runtime()
    # PyTorch's TCP store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{model}/store"
    work, settings = {"release": (release, SAVER_SETTINGS), "update": (update, {})}[mode]
    with ProbedEngine(model_path=model, **SETTINGS, **settings) as engine:
        tokens = generate(engine)
        same, others = work(engine)
        engine.collective_rpc("write_probe", path=f"{model}/probe.json")
    probed = json.loads(Path(model, "probe.json").read_text())
    serving.report_engine({"tokens": tokens, **same}, probed, **others)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, sys.argv[1])
