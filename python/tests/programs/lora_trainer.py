"""Fine-tunes a small Llama with LoRA, while the Trainer measures memory."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from reporting import digest, report, requested, start
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

start()
# No tensor exceeds 1 MiB, and up to that size both allocators round alike.
shape = LlamaConfig(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=2,
    num_attention_heads=4,
)
lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
model = get_peft_model(LlamaForCausalLM(shape), lora)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (16, 64))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        output_dir=folder,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        skip_memory_metrics=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=rows)
    metrics = trainer.train().metrics

report(
    {"loss": metrics["train_loss"], "weights": digest(model.parameters()), **requested()},
    metrics={name: value for name, value in metrics.items() if "mem_gpu" in name},
    weight_bytes=sum(parameter.nbytes for parameter in model.parameters()),
)
