"""A vLLM engine with torch.compile and graphs, which generates before and after its sleeps."""

import os
import tempfile
from functools import partial
from statistics import median

# vLLM reads some of these as it is imported.
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    # Otherwise Inductor picks kernels by timing them, and two engines may round differently.
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "VLLM_CACHE_ROOT": os.path.abspath("vllm-cache"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # These two compile or download kernels that the model does not need.
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}

import card
import serving
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.v1.executor.uniproc_executor import UniProcExecutor


class Executor(UniProcExecutor):
    """Has its rendezvous in a file, since PyTorch's TCP store listens on every interface."""

    def _distributed_args(self) -> tuple[str, int, int]:
        return f"file://{self.vllm_config.model_config.model}/store", 0, 0


class Worker:
    """vLLM adds these methods to its worker, in the engine's process."""

    def start_probe(self) -> None:
        self.probe = serving.Probe()

    def read_probe(self) -> dict[str, object]:
        return self.probe.read() | {
            "compiled": compilation_counter.num_backend_compilations,
            "graphs": compilation_counter.num_cudagraph_captured,
        }


def start(model: str) -> LLM:
    return LLM(
        model,
        skip_tokenizer_init=True,
        max_model_len=serving.CONTEXT_TOKENS,
        max_num_seqs=serving.PROMPTS,
        enable_prefix_caching=False,
        enable_sleep_mode=True,
        # With a cache of a given size, the share is only what must be free at the start.
        kv_cache_memory_bytes=serving.CACHE_BYTES,
        gpu_memory_utilization=0.1,
        # Combined kernels are chosen by timing too.
        compilation_config={"inductor_compile_config": {"combo_kernels": False}},
        distributed_executor_backend=Executor,
        worker_extension_cls="__main__.Worker",
    )


def generate(llm: LLM) -> list[list[int]]:
    greedy = SamplingParams(
        temperature=0, max_tokens=serving.REPLY_TOKENS, ignore_eos=True, detokenize=False
    )
    replies = []
    for batch in serving.batches():
        # Level 0 only pauses the scheduler, so that it sees the whole batch at once.
        llm.sleep(level=0)
        llm.enqueue([{"prompt_token_ids": prompt} for prompt in batch], greedy, use_tqdm=False)
        llm.wake_up(tags=["scheduling"])
        replies += llm.wait_for_completion(use_tqdm=False)
    return [list(reply.outputs[0].token_ids) for reply in replies]


def wake(llm: LLM, level: int) -> None:
    """A sleep of level 1 kept the weights on the host, and one of level 2 dropped them."""
    llm.wake_up(tags=["weights"])
    if level == 2:
        llm.collective_rpc("reload_weights")
    llm.wake_up(tags=["kv_cache"])


def main(model: str) -> None:
    serving.save_model(model)
    llm = start(model)
    llm.collective_rpc("start_probe")
    tokens, tokens_after, freed = generate(llm), [], []
    for level in (1, 1, 2, 1, 2):
        freed.append(card.freed_by(partial(llm.sleep, level), partial(wake, llm, level)))
        tokens_after.append(generate(llm))
    [probed] = llm.collective_rpc("read_probe")
    llm.llm_engine.engine_core.shutdown()
    same = {"tokens": tokens, "tokens_after": tokens_after}
    serving.report_engine(same, probed, freed_bytes=median(freed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
