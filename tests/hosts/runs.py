"""Trains one small model under each host, and records the weights, the learning rates and the skips.

The loss is linear in the weights, and the data are small dyadic numbers. So every run of one host has exactly
the same gradients, in any precision, and only the optimizer's own roundings can part two of them.
"""

import dataclasses
import logging
import os
import tempfile
from unittest import mock

import accelerate
import torch
import transformers

import fusestep.torch
import fusestep.transformers

STEPS, MICRO_BATCHES, LR, BETAS, EPS, DECAY, MAX_NORM = 6, 2, 0.02, (0.8, 0.95), 1e-4, 0.1, 0.0625
OVERFLOWING_STEP = 2
DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "32": torch.float32, "64": torch.float64}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        generator = torch.Generator().manual_seed(0)
        for param in self.parameters():
            param.data = torch.randint(-16, 16, param.shape, generator=generator) / 16

    def forward(self, x, labels):
        return {"loss": (self.linear(x.to(self.linear.weight.dtype)).float() * labels).sum()}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`optimizer` is "stock", "ours" with the host's clip, "fused" with ours, or "in-backward"."""

    optimizer: str
    precision: str  # as Lightning names them
    clips: bool

    @property
    def dtype(self):
        return DTYPES[self.precision.split("-")[0]]

    @property
    def weight_dtype(self):
        return self.dtype if self.precision.endswith("true") else torch.float32

    @property
    def host_clip(self):
        return MAX_NORM if self.clips and self.optimizer in ("stock", "ours") else None

    def batches(self):
        generator = torch.Generator().manual_seed(1)
        for index in range(STEPS * MICRO_BATCHES):
            x, labels = torch.randint(-3, 4, (2, 1, 8), generator=generator).float()
            overflows = self.precision == "16-mixed" and index == OVERFLOWING_STEP * MICRO_BATCHES
            yield {"x": x, "labels": labels * (64 if overflows else 2.0 ** -(7 + index // MICRO_BATCHES % 2))}

    def build(self, model):
        groups = [{"params": [model.linear.weight]}, {"params": [model.linear.bias], "weight_decay": 0.0}]
        kind = torch.optim.AdamW if self.optimizer == "stock" else fusestep.torch.AdamW
        clip = {"clip_global_norm": MAX_NORM if self.clips else float("inf")}
        optimizer = kind(groups, LR, BETAS, EPS, DECAY, **clip if self.optimizer in FUSED else {})
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


FUSED = ("fused", "in-backward")


class Record:
    def __init__(self):
        self.weights, self.rates, self.skips, self._count = None, [], [], 0

    def after_step(self, optimizer):
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        count = max((int(entry["step"]) for entry in optimizer.state.values()), default=0)
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.skips.append(count == self._count)
        self._count, self.optimizer = count, optimizer

    def finish(self, model):
        has_masters = hasattr(self.optimizer, "master_weights")
        self.weights = self.optimizer.master_weights(model) if has_masters else model.state_dict()
        return self


def plain_loop(recipe):
    model, record = Model().to(recipe.weight_dtype), Record()
    optimizer, schedule = recipe.build(model)
    scaler = torch.amp.GradScaler("cpu", enabled=recipe.precision == "16-mixed")
    if recipe.optimizer == "in-backward":
        optimizer.accumulate_in_backward(model)
    for index, batch in enumerate(recipe.batches(), 1):
        with torch.autocast("cpu", recipe.dtype, enabled=recipe.precision.endswith("mixed")):
            loss = model(**batch)["loss"] / MICRO_BATCHES
        scaler.scale(loss).backward()
        if index % MICRO_BATCHES == 0:
            if recipe.host_clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.host_clip)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()
            record.after_step(optimizer)
    return record.finish(model)


def _scale_on_the_cpu(accelerator):
    """Accelerate makes its GradScaler only for an accelerator's device."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    accelerator.state._mixed_precision = "fp16"


def under_accelerate(recipe):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    accelerator = accelerate.Accelerator(
        cpu=True,
        gradient_accumulation_steps=MICRO_BATCHES,
        mixed_precision="bf16" if recipe.precision == "bf16-mixed" else "no",
    )
    if recipe.precision == "16-mixed":
        _scale_on_the_cpu(accelerator)
    model, record = Model().to(recipe.weight_dtype), Record()
    model, optimizer, schedule = accelerator.prepare(model, *recipe.build(model))
    if recipe.optimizer == "in-backward":
        optimizer.optimizer.accumulate_in_backward(model)
    for batch in recipe.batches():
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if recipe.host_clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), recipe.host_clip)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            record.after_step(optimizer)
    return record.finish(model)


def under_trainer(recipe):
    model, record = Model().to(recipe.weight_dtype), Record()

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, *_, optimizer, **__):
            record.after_step(optimizer)

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=MICRO_BATCHES,
            learning_rate=LR,
            adam_beta1=BETAS[0],
            adam_beta2=BETAS[1],
            adam_epsilon=EPS,
            weight_decay=DECAY,
            optim="adamw_torch",  # the fused one hides its skips from the schedule
            max_grad_norm=MAX_NORM * recipe.clips,
            bf16=recipe.precision == "bf16-mixed",
            train_sampling_strategy="sequential",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=list(recipe.batches()))
        trainer.add_callback(Watcher)
        if recipe.precision == "16-mixed":
            _scale_on_the_cpu(trainer.accelerator)
        if recipe.optimizer == "ours":
            trainer.optimizer_cls_and_kwargs = fusestep.torch.AdamW, {"lr": LR, "betas": BETAS, "eps": EPS}
        elif recipe.optimizer in FUSED:
            fusestep.transformers.fuse(trainer, in_backward=recipe.optimizer == "in-backward")
        trainer.train()
    return record.finish(model)


def under_lightning(recipe):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    record = Record()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, schedule = recipe.build(self.model)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

        def on_train_start(self):
            if recipe.optimizer == "in-backward":
                # Through Lightning's wrapper. The recipe in the manual uses the optimizer itself.
                self.optimizers().accumulate_in_backward(self.trainer.model)

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % MICRO_BATCHES == 0:
                record.after_step(self.trainer.optimizers[0])

    # On a CPU, Lightning's Trainer would turn "16-mixed" into "bf16-mixed".
    scaling = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    lightning.Trainer(
        accelerator="cpu",
        **{"plugins": [scaling]} if recipe.precision == "16-mixed" else {"precision": recipe.precision},
        gradient_clip_val=recipe.host_clip,
        accumulate_grad_batches=MICRO_BATCHES,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module := Module(), torch.utils.data.DataLoader(list(recipe.batches()), batch_size=None))
    return record.finish(module.model)


def under_deepspeed(recipe):
    """ZeRO-Offload. Its optimizer steps float32 partitions, which are the weights that are recorded."""
    from deepspeed.utils import safe_get_full_fp32_param

    from hosts.launching import start_deepspeed

    model, record = Model(), Record()
    optimizer, schedule = recipe.build(model)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": recipe.host_clip or 0.0,
        "bf16": {"enabled": recipe.precision == "bf16-mixed"},
        "fp16": {"enabled": recipe.precision == "16-mixed"},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 1024},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
    deepspeed = start_deepspeed()
    # DeepSpeed refuses float16 on a CPU without instructions for it, which PyTorch can do without.
    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True):
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=schedule, config=config
        )
    for index, batch in enumerate(recipe.batches(), 1):
        engine.backward(engine(**batch)["loss"])
        engine.step()
        if index % MICRO_BATCHES == 0:
            record.after_step(optimizer)
    record.weights = {name: safe_get_full_fp32_param(param) for name, param in model.named_parameters()}
    return record
