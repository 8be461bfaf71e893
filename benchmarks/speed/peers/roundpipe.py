"""RoundPipe at its quickest: state in RAM, the update on the CPU and one step stale, and no clipping."""

from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.speed.cases import Case
from benchmarks.speed.peers.batches import Batch
from benchmarks.speed.peers.common import model_of, set_up, time_steps
from benchmarks.speed.steps import Duration, Result
from benchmarks.speed.workloads import LEARNING_RATE, WEIGHT_DECAY


def run(case: Case, duration: Duration, scratch: Path) -> Result:
    if (device := set_up(case)).type != "cuda":
        raise ValueError("RoundPipe needs a GPU's streams")
    import roundpipe
    from roundpipe.models import llama

    # Its preset calls this with the arguments of an older transformers. Rows are padded on the right, so need no mask.
    llama.create_causal_mask = lambda **arguments: None
    plain = model_of(case.workload, torch.bfloat16).train()
    for parameter in plain.parameters():  # adapters too, since it keeps fp32 masters of its own
        parameter.data = parameter.data.bfloat16()
    model = roundpipe.wrap_model_to_roundpipe(plain, use_sequential_preset=True, optim_dtype=torch.float32)
    optimizer = roundpipe.optim.Adam(
        model.optim_parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, decoupled_weight_decay=True
    )

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    def step(micro_batches: Sequence[Batch]) -> torch.Tensor:
        inputs = [batch | {"return_logits": False} for batch in micro_batches]  # for its chunked loss
        count = len(inputs)
        loss = model.forward_backward(
            input_kwargs=inputs[0],
            loss_fn=lambda output, _: output.loss / count,
            run_config=roundpipe.RoundPipeRunConfig(
                num_microbatch=count,
                split_input=lambda *whole: ([()] * count, inputs),
                split_label=lambda *whole: [None] * count,
            ),
        )
        model.step(update)
        return loss

    return time_steps(case, duration, device, step, inputs_on_host=True)
