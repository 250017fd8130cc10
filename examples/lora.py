"""Private LoRA for a model of Hugging Face's. It needs transformers and peft.

`python lora.py FOLDER` adapts a pretrained encoder. Without one, it makes up a tiny encoder.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, BertConfig

import fedsim

torch.manual_seed(0)
if sys.argv[1:]:
    model = AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
else:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=200, num_hidden_layers=2, **sizes)
    model = AutoModelForSequenceClassification.from_config(config)
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=4))


def notes(count):
    """Made-up token ids, of which the label decides the range. Use your tokenizer's here."""
    labels = torch.randint(2, (count,))
    ids = torch.randint(10, (count, 8)) + 100 + 10 * labels[:, None]
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


run = fedsim.run(
    """strategy=dp_sgd strategy.lr=2 rounds=20 participation.per_round=50
    privacy=bisr privacy.epsilon=8 privacy.noise_source=seed""",
    data={name: notes(200) for name in ("north", "south", "west")},
    model=model,
)
run.module().save_pretrained(run.folder / "adapters")
