"""The options of a run. Each is declared once here; its flag, config key and docs row come from that."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megatrain_tiered.common.quantities import NUMBER_LIMIT, ceil_div, parse_duration
from megatrain_tiered.errors import OptionError, quoted
from megatrain_tiered.option_kinds import (
    COUNT,
    FRACTION,
    INTERVAL,
    MAPPING,
    NON_NEGATIVE,
    POSITIVE,
    SHARE_OR_COUNT,
    SIZE,
    SWITCH,
    WHOLE,
    Kind,
    choice_kind,
    number_kind,
    split_names,
    text_kind,
)

OPTIMIZERS = {
    "adamw": "megatrain_tiered.optim.adamw:AdamW",
    "adamw_8bit": "megatrain_tiered.optim.adamw:AdamW8Bit",
    "muon": "megatrain_tiered.optim.muon:Muon",
}
_TRANSFORMERS_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), "adamw_8bit"),
}
_MASTER_BITS = Kind("32|24", number_kind(int, lambda n: n in (32, 24), "32 or 24").parse)
_RANK = number_kind(int, lambda n: 1 <= n <= 4096, "a whole number from 1 to 4096")
_EXACT = {"optim": "adamw", "master_bits": 32, "update": "after-step"}
_LEAN = {"optim": "adamw_8bit", "master_bits": 24, "update": "in-backward"}
# LoRA's options, each with its name in PEFT:
LORA_LISTS = {
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
}
LORA_NUMBERS = {"lora_r": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora"}
_SCHEDULERS = (
    "linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr",
    "polynomial", "constant", "constant_with_warmup", "inverse_sqrt", "warmup_stable_decay",
)  # fmt: skip


_TO_READ = ("host_memory", "cache_size", "gpu_memory", "gpu_tier", "io", "device", "compute_dtype", "trust_remote_code")
GENERATE_OPTIONS = (*_TO_READ, "chat_template", "column", "data_encoding", "seed")
EVAL_OPTIONS = (
    *_TO_READ,
    "chat_template",
    "column",
    "data_encoding",
    "batch_size",
    "max_length",
    "long_rows",
    "train_on",
)
"""The options of `train` that these commands take too."""


def _optimizer(value: Any) -> str:
    name = _TRANSFORMERS_OPTIMIZERS.get(value, value) if isinstance(value, str) else value
    return choice_kind(*OPTIMIZERS).parse(name)


def _objective(value: Any) -> Any:
    return value if callable(value) else choice_kind("sft", "dpo").parse(value)


def _option(group: str, kind: Kind, default: Any, text: str) -> Any:
    """Declare a field of TrainOptions. A default of () makes the option repeatable."""
    return dataclasses.field(default=default, metadata={"group": group, "kind": kind, "help": text})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def steps_between(interval: float | None, total_steps: int) -> int | None:
    """Convert --save-steps or --eval-steps to whole steps. A share of the run is rounded up, as in transformers."""
    return None if interval is None else math.ceil(interval * total_steps if interval < 1 else interval)


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Everything about a run but its store and its data. Values may be given as they are typed in a flag."""

    # fmt: off
    host_memory: int | None = _option("memory", SIZE, None,
        "Cap on the run's resident memory on each machine. Default: 90% of what free RAM and the cgroup limit allow.")
    cache_size: int | None = _option("memory", SIZE, None,
        "Size of the host cache. Default: what --host-memory leaves.")
    gpu_memory: int | None = _option("memory", SIZE, None,
        "Cap on the GPU memory that PyTorch reserves. Default: all that is free.")
    gpu_tier: str = _option("memory", choice_kind("all", "activations", "off"), "all",
        "What may stay in spare GPU memory: state, gradients and activations; only activations; or nothing.")
    cache_policy: str = _option("memory", choice_kind("lookahead", "lru"), "lookahead",
        "Which chunk leaves a full cache.")
    io: str = _option("memory", choice_kind("auto", "direct", "mmap", "gds"), "auto",
        "How chunks reach the disk. auto is gds where true GPUDirect works, else direct wherever O_DIRECT works.")
    work_dir: tuple[str, ...] = _option("memory", text_kind("DIR"), (),
        "Folder for the chunks written between checkpoints. Repeat it to stripe them over several drives.")

    device: str = _option("compute", choice_kind("auto", "cpu", "cuda"), "auto",
        "Where to compute. auto is cuda if there is a GPU.")
    compute_dtype: str | None = _option("compute", choice_kind("bf16", "fp32"), None,
        "Precision of forward and backward. Default: bf16 where the hardware has it.")
    freeze: tuple[str, ...] = _option("compute", text_kind("PATTERN"), (),
        "Do not train the tensors whose names contain this pattern, such as embed_tokens or 'layers.[0-3].*'.")
    torch_compile: bool | None = _option("compute", SWITCH, None,
        "Compile the layers, the loss and the update. Default: where that pays, which is on a GPU for a run that is "
        "long enough. Where no compiler works, the run warns and goes on without.")
    trust_remote_code: bool = _option("compute", SWITCH, False,
        "Run the Python code that came with the model.")

    batch_size: int = _option("batch", COUNT, 64,
        "Sequences per optimizer step. Each step pays for the disk once, so larger is faster per token.")
    micro_batch_size: int | None = _option("batch", COUNT, None,
        "Sequences on the device at once. Default: what fits, with rows of like length together.")
    max_length: int | None = _option("batch", number_kind(int, lambda n: n >= 2, "a whole number of 2 or more"), None,
        "Most tokens in a sequence. Default: 2048, or the model's limit if that is lower.")
    long_rows: str | None = _option("batch", choice_kind("truncate", "split", "drop"), None,
        "What happens to a row over --max-length. Default: split text, truncate the rest.")
    packing: str = _option("batch", choice_kind("off", "isolated", "concat"), "off",
        "Fill sequences with several rows. isolated keeps them from seeing each other; concat cuts full blocks.")
    chat_template: str | None = _option("batch", text_kind("TEMPLATE"), None,
        "Chat template to use instead of the model's: chatml, Jinja or a file of it, or a model's folder or Hub name.")
    train_on: str = _option("batch", choice_kind("answers", "chats", "all"), "answers",
        "Which tokens are trained: the answers; also every token of a row of messages, as in TRL; or also the prompts.")
    column: tuple[str, ...] = _option("batch", text_kind("FIELD=COLUMN"), (),
        "Read a field from a column of another name, such as prompt=question.")
    data_encoding: str | None = _option("batch", text_kind("NAME"), None,
        "Encoding of the data files. Default: UTF-8, or what a byte order mark says.")
    no_shuffle: bool = _option("batch", SWITCH, False,
        "Take the rows in the order of the data.")
    seed: int = _option("batch", number_kind(int, lambda n: 0 <= n < 2**32, "a whole number from 0 to 2^32 - 1"), 42,
        "Seeds the order of the rows, and dropout.")

    optim: str = _option("optimizer", Kind("|".join(OPTIMIZERS), _optimizer), None,
        "The update rule. adamw_8bit keeps its moments in 8 bits, and muon uses Muon for the layers' matrices. "
        "Default: adamw.")
    master_bits: int = _option("optimizer", _MASTER_BITS, None,
        "Bits of a master weight. With 24, updates are rounded stochastically. Default: 32.")
    update: str = _option("optimizer", choice_kind("after-step", "in-backward"), None,
        "When the update runs. in-backward stores no gradient, but clips each layer on its own. Default: after-step.")
    lean: bool = _option("optimizer", SWITCH, False,
        "Move 12 bytes a parameter instead of 30: --optim adamw_8bit --master-bits 24 --update in-backward, "
        "where those are not given.")
    learning_rate: float = _option("optimizer", NON_NEGATIVE, 5e-5,
        "Peak learning rate.")
    lr_scheduler_type: str = _option("optimizer", choice_kind(*_SCHEDULERS), "linear",
        f"Learning-rate schedule: {', '.join(_SCHEDULERS)}.")
    lr_scheduler_kwargs: dict[str, Any] | None = _option("optimizer", MAPPING, None,
        "Further arguments of the schedule, as in transformers.")
    warmup_steps: float = _option("optimizer", NON_NEGATIVE, 0,
        "Steps of linear warm-up. A value below 1 is a share of the run.")
    weight_decay: float = _option("optimizer", NON_NEGATIVE, 0.0,
        "Decoupled weight decay. Biases and norms get none.")
    adam_beta1: float = _option("optimizer", FRACTION, 0.9,
        "Decay of the first moment.")
    adam_beta2: float = _option("optimizer", FRACTION, 0.999,
        "Decay of the second moment.")
    adam_epsilon: float = _option("optimizer", POSITIVE, 1e-8,
        "Added to the update's denominator.")
    max_grad_norm: float = _option("optimizer", NON_NEGATIVE, 1.0,
        "Clip the global gradient norm to this. 0 turns clipping off.")

    objective: str | Callable[..., Any] = _option("objective", Kind("sft|dpo", _objective), "sft",
        "What is minimised: cross-entropy, or DPO on pairs of chosen and rejected answers, which --batch-size counts.")
    beta: float | None = _option("objective", POSITIVE, None,
        "How strongly DPO holds the model to the weights that the run began with. Default: 0.1.")

    lora_r: int | None = _option("lora", _RANK, None,
        "Train low-rank adapters of this rank, and only read the model. Default: train the whole model.")
    lora_alpha: float | None = _option("lora", POSITIVE, None,
        "An adapter's result is scaled by this over the rank. Default: twice the rank.")
    lora_dropout: float | None = _option("lora", FRACTION, None,
        "Dropout on an adapter's input. Default: 0.")
    lora_target_modules: tuple[str, ...] = _option("lora", text_kind("NAME"), (),
        "Adapt the modules whose names end so, such as q_proj. One regular expression, or none, will do too. "
        "Default: all-linear.")
    lora_target_parameters: tuple[str, ...] = _option("lora", text_kind("NAME"), (),
        "Also adapt the parameters whose names end so, such as experts.down_proj.")
    lora_modules_to_save: tuple[str, ...] = _option("lora", text_kind("NAME"), (),
        "Train these modules in full beside the adapters, such as lm_head.")
    use_rslora: bool = _option("lora", SWITCH, False,
        "Scale by --lora-alpha over the square root of the rank.")
    init_adapter: str | None = _option("lora", text_kind("DIR"), None,
        "Train on from this PEFT adapter, with its settings.")

    max_steps: int = _option("run", number_kind(int, lambda n: n >= 1 or n == -1, "1 or more, or -1 for no limit"), -1,
        "Optimizer steps in the run. Overrides --num-train-epochs unless it is -1.")
    num_train_epochs: float = _option("run", POSITIVE, 1.0,
        "Passes over the data.")
    stop_after: int | None = _option("run", COUNT, None,
        "Commit and exit at this step, leaving the schedule as it is.")
    max_time: float | None = _option("run", Kind("TIME", parse_duration), None,
        "Stop, the last commit included, within this time, such as 23h. The exit status is then 75.")
    eval_steps: float | None = _option("run", INTERVAL, None,
        "Steps between evaluations. A value below 1 is a share of the run. "
        "Default: only after the last step.")
    eval_split: float | None = _option("run", SHARE_OR_COUNT, None,
        "Hold out so many sequences of --data to evaluate on, instead of --eval-data. A value below 1 is a share.")
    eval_on_start: bool = _option("run", SWITCH, False,
        "Evaluate before the first step too.")
    early_stopping_patience: int | None = _option("run", COUNT, None,
        "Stop after so many evaluations in a row that are no better than the best.")
    report_to: tuple[str, ...] = _option("run", choice_kind("tensorboard", "wandb", "none"), (),
        "Also send the metrics there.")

    output_dir: str | None = _option("saving", text_kind("DIR"), None,
        "Train in a new store here, and leave STORE untouched. If it exists, its run is resumed.")
    init_step: int | None = _option("saving", WHOLE, None,
        "The checkpoint of STORE that a new --output-dir starts from. Default: the newest.")
    save_steps: float | None = _option("saving", INTERVAL, None,
        "Steps between checkpoints. A value below 1 is a share of the run. "
        "Default: by time, so that they cost under 5%. The last step is always saved.")
    save_total_limit: int = _option("saving", COUNT, 1,
        "Checkpoints to keep, besides step 0.")
    keep_best: bool = _option("saving", SWITCH, False,
        "Also keep the checkpoint with the lowest evaluation loss, for `export --step best`.")
    no_save: bool = _option("saving", SWITCH, False,
        "Write no checkpoint, so the training is thrown away. For benchmarks.")
    # fmt: on

    def __post_init__(self) -> None:
        if self.lora_target_parameters and isinstance(self.lora_target_modules, list):  # as in PEFT, [] is then none
            object.__setattr__(self, "lora_target_modules", self.lora_target_modules or "none")
        for option in dataclasses.fields(self):
            object.__setattr__(self, option.name, _parsed(option, getattr(self, option.name)))
        for name in LORA_LISTS:
            object.__setattr__(self, name, split_names(getattr(self, name)))
        for name, default in (_LEAN if self.lean else _EXACT).items():
            object.__setattr__(self, name, getattr(self, name) or default)
        if self.init_step is not None and self.output_dir is None:
            raise OptionError("--init-step chooses where a new run starts, so it needs --output-dir.")
        if self.objective == "dpo":
            object.__setattr__(self, "beta", self.beta or 0.1)
        elif self.beta:
            raise OptionError("--beta is an option of DPO, which --objective dpo turns on.")
        if self.objective != "sft" and (self.packing != "off" or self.long_rows == "split"):
            given = "--long-rows split" if self.packing == "off" else f"--packing {self.packing}"
            raise OptionError(f"This objective takes each row whole and apart, so it does not work with {given}.")
        if self.objective == "dpo" and self.train_on != "answers":
            raise OptionError(f"DPO compares answers, so it does not work with --train-on {self.train_on}.")
        if self.keep_best and self.no_save:
            raise OptionError("--keep-best needs checkpoints, which --no-save turns off.")
        if self.early_stopping_patience and not self.eval_steps:
            raise OptionError("--early-stopping-patience counts evaluations, so it needs --eval-steps.")
        lora = (each.name for each in dataclasses.fields(self) if each.metadata["group"] == "lora")
        if not self.adapts and (idle := next((name for name in lora if getattr(self, name)), None)):
            raise OptionError(f"{flag(idle)} is an option of LoRA, which --lora-r turns on.")

    @property
    def adapts(self) -> bool:
        """Whether the run trains an adapter."""
        return bool(self.lora_r or self.init_adapter)

    @property
    def objective_name(self) -> str:
        """The objective as a run records it. A function is known by its name."""
        return (
            self.objective
            if isinstance(self.objective, str)
            else f"the function {getattr(self.objective, '__name__', type(self.objective).__name__)}"
        )

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)} | {
            "objective": self.objective_name
        }

    def made_lean(self) -> "TrainOptions":
        """Return these options with the lightest state that keeps their update rule."""
        changes: dict[str, Any] = _LEAN | {"lean": True} | ({} if self.optim == "adamw" else {"optim": self.optim})
        return dataclasses.replace(self, **changes)

    def total_steps(self, sequences: int) -> int:
        """Return the length of a run over data of so many sequences."""
        if self.max_steps > 0:
            return self.max_steps
        steps = self.num_train_epochs * ceil_div(sequences, self.batch_size)
        if steps >= NUMBER_LIMIT:
            raise OptionError(f"--num-train-epochs is {self.num_train_epochs:g}, but a run has fewer than 2^63 steps.")
        return math.ceil(steps)

    @classmethod
    def check(cls, values: Mapping[str, Any]) -> None:
        """Check each of some options on its own. An unknown key is an OptionError with a suggestion."""
        options = {option.name: option for option in dataclasses.fields(cls)}
        for key, value in values.items():
            if key not in options:
                close = difflib.get_close_matches(key, options, n=1)
                hint = f"Did you mean {close[0]}?" if close else "`megatrain-tiered train --help` lists the options."
                raise OptionError(f"There is no option {quoted(key)}. {hint}")
            _parsed(options[key], value)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "TrainOptions":
        cls.check(values)
        return cls(**values)


def flags_for_lean(given: Mapping[str, Any]) -> str | None:
    """Return the flags that turn the `given` options into their `made_lean`, if that is lighter and not LoRA.

    An option that is given wins over --lean, as a recipe's `optim: adamw_torch` does. So it has to be named too.
    """
    now, asked = TrainOptions.from_mapping(given), TrainOptions.from_mapping({**given, "lean": True})
    lightest = now.made_lean()
    wanted = {name: getattr(lightest, name) for name in _LEAN}
    if now.adapts or all(getattr(now, name) == value for name, value in wanted.items()):
        return None
    return "--lean" + "".join(f" {flag(name)} {each}" for name, each in wanted.items() if getattr(asked, name) != each)


def _parsed(option: dataclasses.Field[Any], value: Any) -> Any:
    if value is None:
        value = option.default
    if value is None:
        return None
    parse = option.metadata["kind"].parse
    try:
        if option.default == ():
            return tuple(map(parse, value if isinstance(value, list | tuple) else [value]))
        return parse(value)
    except ValueError as error:
        raise OptionError(f"{flag(option.name)} is {quoted(value)}, but must be {error}.") from None
    except OptionError as error:
        raise OptionError(f"{flag(option.name)}: {error}") from None
