"""Small tokenizers, and shorthands for the data tests."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from megatrain_tiered.data.dataset import Dataset

VOCAB_SIZE = 600
CORPUS = [
    "The river runs past the old mill, and the miller counts his sacks of flour.\n\n",
    "What is the weather in the hills today? It is cold and clear, with wind from the north.\n",
    "user assistant system tool Answer Question one two three four five 0123456789",
]
TURN_TOKENS = ["<|im_start|>", "<|im_end|>", "<open>", "<body>", "<close>", "<done>", "<call>"]
SIMPLE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(
    folder: Path, *, pieces: bool = False, bos: bool = False, turn_tokens: bool = True, template: str | None = None
) -> Path:
    """A byte-level BPE, or with `pieces` one that marks spaces as SentencePiece does. Its pad token is its EOS."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if pieces:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = [*map(chr, range(33, 127)), "\n", "é"]
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", "<unk>", *(TURN_TOKENS if turn_tokens else [])]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 90, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS * 2, trainer)
    backend.add_tokens(["<think>", "</think>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def write_jsonl(path: Path, rows: Iterable[Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def chat(*contents: str) -> dict[str, Any]:
    """A row in which the user and the assistant take turns."""
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]}


def ids_of(dataset: Dataset) -> list[list[int]]:
    return [dataset[index].input_ids.tolist() for index in range(len(dataset))]


def labels_of(dataset: Dataset) -> list[list[int]]:
    return [dataset[index].labels.tolist() for index in range(len(dataset))]


def trained_texts(dataset: Dataset, tokenizer: Any, index: int = 0) -> list[str]:
    """Each run of trained tokens in one sequence, decoded."""
    runs: list[list[int]] = [[]]
    for label in dataset[index].labels.tolist():
        if label == -100:
            runs.append([])
        else:
            runs[-1].append(label)
    return [tokenizer.decode(run) for run in runs if run]
