"""The training step. A run, the timer, `check` and the benchmarks all call this one."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from harness.config.settings import Settings
from harness.errors import get_first_line, is_out_of_memory
from harness.train import guard, kernels
from harness.train.compiling import compile_stages
from harness.train.cuda_graph import CaptureError, GraphRunner, Values
from harness.train.device import release_freed_memory
from harness.train.fast_path import FastPath
from harness.train.machine import Machine
from harness.train.optim import Optimizer
from harness.train.step_inputs import StepInputs
from harness.train.variant_state import snapshot_variant_state
from model import Batch, Model

TRIAL_PROGRESS = 0.5  # where neither a term that fades in nor one that fades out is zero
TRIAL_LOSS_SCALE = 256.0  # GradScaler starts so high that the first steps overflow


class TrainStep:
    """It is the plain step until `optimize` is called."""

    def __init__(self, model: Model, settings: Settings, machine: Machine) -> None:
        self.model, self.settings, self.machine = model, settings, machine
        self.optimizer = Optimizer(model, settings)
        self.forward: nn.Module = FastPath(model, settings.gradient_checkpointing)
        self.is_compiled = False
        self.graphs: GraphRunner | None = None

    def __call__(self, batches: list[Batch], learning_rate: float, progress: float = 1.0) -> Values:
        """Returns the loss and the other logged values, on the device. Nothing here waits for the device."""
        was_evaluated = not self.model.training
        if was_evaluated:
            self.model.train()
        inputs = StepInputs(batches, torch.tensor(learning_rate), torch.tensor(progress))
        if self.graphs:
            try:
                if was_evaluated:
                    self.graphs.require_constant_state()
                return self.graphs(inputs)
            except CaptureError as error:
                self.disable_graphs(str(error))
        inputs = inputs.to(self.machine.device.torch_device)
        return self.run(inputs.batches, learning_rate, inputs.progress if self.is_compiled else progress)

    def run(self, batches: list[Batch], learning_rate: float | Tensor, progress: float | Tensor) -> Values:
        logged = self.run_forward_backward(self.forward, batches, progress, self.optimizer.scaler.scale)
        self.optimizer.step(learning_rate)  # clips the gradients first
        return logged

    def run_forward_backward(
        self, forward: nn.Module, batches: list[Batch], progress: float | Tensor, scale_loss: Callable[[Tensor], Tensor]
    ) -> Values:
        """A step has several batches if gradients are accumulated. Returns this process's part of what is logged."""
        device, processes = self.machine
        self.model.set_progress(progress)
        logged: Values = {}
        for batch in batches:
            fraction = len(batch.input_ids) / self.settings.batch_size
            with processes.sync_gradients_if(batch is batches[-1], forward):
                with device.autocast():
                    outputs = forward(batch)
                loss = outputs.loss
                parts = {"loss": loss} | {name: fraction * value for name, value in outputs.logged.items()}
                if outputs.added_loss is not None:  # a variant's penalty
                    parts["added_loss"] = fraction * outputs.added_loss
                    loss = loss + parts["added_loss"]
                if processes.count > 1:  # DDP averages over processes, and their parts must add up
                    loss = loss * processes.count
                scale_loss(loss).backward()
            for name, part in parts.items():
                logged[name] = logged[name] + part.detach() if name in logged else part.detach()
        return logged

    # Optimisations. Each is used only if it gives the plain step's loss and gradients.

    def optimize(self, batch: Batch, compiles: bool) -> None:
        """Turn on fused operations, the compiler and graph replay. `batch` is the run's first."""
        settings, (device, processes) = self.settings, self.machine
        self.model.train()
        fused_ops = kernels.select_fused_ops(self.model, device.torch_device)
        uses_graphs = bool(settings.cuda_graph) and device.is_asynchronous and processes.count == 1
        if settings.cuda_graph is True and not uses_graphs:
            self.disable_graphs("it needs one process on a CUDA device")
        # On a GPU the plain step forms attention weights that the fused one does not, so it recomputes to fit.
        recomputes = settings.gradient_checkpointing or (device.kind == "cuda" and batch.input_ids.shape[1] > 128)
        plain, batches = FastPath(self.model, recomputes), [batch.to(device.torch_device)]
        with release_freed_memory(device.kind):
            expected = self.run_trial(partial(self.compute_gradients, plain, batches, TRIAL_PROGRESS))

        for compiled in [True, False] if compiles else [False]:
            forward = FastPath(self.model, settings.gradient_checkpointing, fused_ops)
            failure = self.find_failure(forward, batch, expected, compiled)
            if not (failure := next(filter(None, processes.gather(failure)), None)):
                self.forward, self.is_compiled = forward, compiled
                break
            if compiled:
                processes.print_rank0(f"The compiled step is not used: {failure}; running uncompiled.")
            else:
                processes.print_rank0(f"Fused operations are not used: {failure}; running the plain step.")

        if uses_graphs and (failure := self.find_replay_failure(batch, expected)):
            self.disable_graphs(failure)
        elif uses_graphs:
            self.graphs = GraphRunner(lambda inputs: self.run(*inputs), self.model, device.torch_device)
        self.forward = processes.wrap_ddp(self.forward, find_unused_parameters=bool(settings.get_user_classes()))

    def find_failure(self, forward: FastPath, batch: Batch, expected: Values, compiled: bool) -> str | None:
        device = self.machine.device
        progress = torch.tensor(TRIAL_PROGRESS, device=device.torch_device) if compiled else TRIAL_PROGRESS
        compute = partial(self.compute_gradients, forward, [batch.to(device.torch_device)], progress)
        try:
            if compiled:
                compile_stages(forward, device.kind, fixed_shapes=batch.token_indices is None)
                self.run_trial(compute, dropout=True)  # so that no step's time includes compiling
            return guard.find_mismatch(expected, self.run_trial(compute), device.precision)
        except Exception as error:  # only trying shows whether a compiler, its headers and its kernels all work here
            if is_out_of_memory(error):
                raise
            return f"it fails with {type(error).__name__} ({get_first_line(error)[:160]})"

    def find_replay_failure(self, batch: Batch, expected: Values) -> str | None:
        def compute(inputs: StepInputs) -> Values:
            return self.compute_gradients(self.forward, inputs.batches, inputs.progress)

        graphs = GraphRunner(compute, self.model, self.machine.device.torch_device)
        inputs = StepInputs([batch], torch.tensor(0.0), torch.tensor(TRIAL_PROGRESS))

        def replay() -> Values:
            restore_buffers = snapshot_variant_state(self.model.get_attentions(), tensors_only=True)
            graphs(inputs)  # eagerly, which also fills a variant's caches
            restore_buffers()
            self.machine.device.seed(0)
            return graphs(inputs)

        try:
            return guard.find_mismatch(expected, self.run_trial(replay), self.machine.device.precision)
        except Exception as error:  # a variant may also fail on a tensor as `progress`
            return get_first_line(error)[:240]

    def run_trial(self, compute: Callable[[], Values], dropout: bool = False) -> Values:
        """It leaves the model and its variants as they were."""
        restore, progress = snapshot_variant_state(self.model.get_attentions()), self.model.config.training_progress
        self.machine.device.seed(0)
        try:
            with nullcontext() if dropout else guard.disable_dropout(self.model):
                return compute()
        finally:
            restore()
            self.model.set_progress(progress)
            self.model.zero_grad()

    def compute_gradients(self, forward: nn.Module, batches: list[Batch], progress: float | Tensor) -> Values:
        scale = TRIAL_LOSS_SCALE if self.machine.device.precision == "fp16" else 1.0
        values = self.run_forward_backward(forward, batches, progress, lambda loss: scale * loss)
        values |= {guard.GRADIENT + name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        self.model.zero_grad()
        return values

    def disable_graphs(self, reason: str) -> None:
        self.graphs = None
        self.machine.processes.print_rank0(f"CUDA graph replay is not used: {reason}; running eagerly.")
