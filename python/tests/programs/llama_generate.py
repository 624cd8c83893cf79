"""Loads a small Llama and generates with a dynamic cache, then with a static one."""

import tempfile

import torch
from reporting import digest, report, requested, reset_peak, start
from torch._dynamo.utils import counters
from torch._inductor import config, cudagraph_trees
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

# Deterministic algorithms would change how the cache's update is compiled. These settings are
# enough to keep timings from choosing the order in which a kernel sums.
start(deterministic_algorithms=False)
config.test_configs.force_filter_reduction_configs = True
config.dynamic_scale_rblock = False
config.shape_padding = False
config.triton.autotune_pointwise = False

shape = LlamaConfig(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=1,
    num_attention_heads=4,
    eos_token_id=None,
)
with tempfile.TemporaryDirectory() as folder:
    LlamaForCausalLM(shape).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
prompt = torch.randint(1024, (2, 16)).to("cuda")


def generate(**options: str) -> str:
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=16,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    assert output.sequences.shape == (2, 32)
    return digest([output.sequences, *output.logits])


# Threads load the weights and compiling may time kernels, so neither has a repeatable peak.
reset_peak()
same = {"dynamic": generate(), "requested_by_dynamic": requested()}
same |= {"static": generate(cache_implementation="static"), "current": requested()["current"]}
same["skips"] = counters["inductor"]["cudagraph_skips"]
report(
    same,
    devices=sorted({parameter.device.type for parameter in model.parameters()}),
    graphs=len(list(cudagraph_trees.get_manager(0).get_roots())),
)
