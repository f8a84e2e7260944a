"""Fine-tune distilgpt2 for a few steps with Hugging Face's Trainer. The model is a 350 MB download.

python examples/finetune_distilgpt2.py
nearone report runs/distilgpt2
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import nearone
from nearone.integrations.transformers import MonitorCallback

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "Adam keeps a running mean of the gradient and of its square.",
    "The step is the first mean divided by the root of the second.",
]


def make_trainer(optimizer_class):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return Trainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL),
        args=TrainingArguments(
            "runs/distilgpt2-checkpoints",
            max_steps=4,
            per_device_train_batch_size=1,
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=False,
        ),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokenizer(SENTENCES).input_ids],
        optimizer_cls_and_kwargs=(optimizer_class, {"lr": 5e-5}),
    )


if __name__ == "__main__":
    trainer = make_trainer(nearone.AdamW)
    trainer.add_callback(MonitorCallback(trainer, "runs/distilgpt2", window=2))
    trainer.train()
