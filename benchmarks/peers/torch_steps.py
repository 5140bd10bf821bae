"""BERT-Large and ResNet-50 as a PyTorch user would tune them: compiled, fused and autocast."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

_WIDTH, _HEADS, _LAYERS, _DROPOUT = 1024, 16, 24, 0.1
# The vocabulary is padded to a multiple of 8, for the tensor cores.
_VOCABULARY, _LENGTH, _PREDICTIONS = 30528, 128, 20
_LOSS_SCALE = 128.0


class _Layer(nn.Module):
    """One Transformer layer of BERT-Large."""

    def __init__(self) -> None:
        super().__init__()
        self.joined, self.output = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, x: Any, mask: Any) -> Any:
        parts = self.joined(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        heads = functional.scaled_dot_product_attention(*parts, mask, _DROPOUT)
        attended = self.output(heads.transpose(1, 2).flatten(2))
        # Autocast would leave the norms' outputs in float32, which costs bandwidth.
        x = self.first_norm(x + functional.dropout(attended, _DROPOUT)).to(attended.dtype)
        inner = self.down(functional.gelu(self.up(x), approximate="tanh"))
        return self.second_norm(x + functional.dropout(inner, _DROPOUT)).to(inner.dtype)


class _Bert(nn.Module):
    """BERT-Large with its pretraining losses and one fixed batch.

    Its layers share one compilation. Only the masked positions are scored.
    """

    def __init__(self, batch: int) -> None:
        super().__init__()
        sizes = (_VOCABULARY, 2, _LENGTH)
        self.words, self.segments, self.places = (nn.Embedding(n, _WIDTH) for n in sizes)
        self.norm, self.layers = nn.LayerNorm(_WIDTH), nn.ModuleList()
        self.layers.extend(_Layer() for _ in range(_LAYERS))
        activation, norm = nn.GELU("tanh"), nn.LayerNorm(_WIDTH)
        self.transform = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), activation, norm)
        self.word_bias = nn.Parameter(torch.zeros(_VOCABULARY))
        self.pair = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 2))
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)
        self.ids = torch.randint(_VOCABULARY, (batch, _LENGTH))
        self.segment_ids = torch.randint(2, (batch, _LENGTH))
        self.mask = torch.ones(batch, 1, 1, _LENGTH, dtype=torch.bool)
        self.positions = torch.rand(batch, _LENGTH).argsort()[:, :_PREDICTIONS]
        self.labels = torch.randint(_VOCABULARY, (batch * _PREDICTIONS,))
        self.pair_labels = torch.randint(2, (batch,))

    def compile_parts(self) -> None:
        self._embed, self._loss = map(torch.compile, (self._embed, self._loss))  # type: ignore[method-assign]
        for layer in self.layers:
            layer.compile()

    def optimizer(self) -> Any:
        """Returns a fused AdamW. PyTorch has no fused LAMB, and AdamW does less work than LAMB."""
        return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)

    def forward(self) -> Any:
        x = self._embed()
        for layer in self.layers:
            x = layer(x, self.mask)
        return self._loss(x)

    def _embed(self) -> Any:
        x = self.norm(self.words(self.ids) + self.segments(self.segment_ids) + self.places.weight)
        return functional.dropout(x, _DROPOUT).to(torch.get_autocast_dtype(x.device.type))

    def _loss(self, x: Any) -> Any:
        masked = self.transform(x.take_along_dim(self.positions[..., None], 1).flatten(0, 1))
        logits = functional.linear(masked, self.words.weight, self.word_bias)
        pair_loss = functional.cross_entropy(self.pair(x[:, 0]), self.pair_labels)
        return functional.cross_entropy(logits, self.labels) + pair_loss


def _unit(inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    """One bottleneck block of ResNet-50 v1.5."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        units = _unit(inputs, width, 1), _unit(width, width, 3, stride), _unit(width, 4 * width, 1)
        self.branch = nn.Sequential(units[0], nn.ReLU(), units[1], nn.ReLU(), units[2])
        self.shortcut = (
            _unit(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()
        )

    def forward(self, x: Any) -> Any:
        return (self.branch(x) + self.shortcut(x)).relu()


class _ResNet(nn.Module):
    """ResNet-50 v1.5 in channels-last layout, with its loss and one fixed batch."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        layers, channels = [_unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for number in range(blocks):
                layers.append(_Bottleneck(channels, 64 << stage, 2 if stage and not number else 1))
                channels = 256 << stage
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1001)
        self.network = nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)
        self.images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
        self.labels = torch.randint(1000, (batch,))

    def compile_parts(self) -> None:
        self.compile()

    def optimizer(self) -> Any:
        return torch.optim.SGD(self.parameters(), 1e-3, 0.875, weight_decay=3e-5, fused=True)

    def forward(self) -> Any:
        return functional.cross_entropy(self.network(self.images), self.labels, label_smoothing=0.1)


class TorchStep:
    """A compiled PyTorch training step. Each call starts one step.

    Args:
        model: "bert" or "resnet".
        batch: The batch size.
        precision: The type for autocast: "float16" or "bfloat16".
    """

    def __init__(self, model: str, batch: int, precision: str) -> None:
        self._dtype = getattr(torch, precision)
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._clips = model == "bert"
        kind: Any = {"bert": _Bert, "resnet": _ResNet}[model]
        torch.backends.cudnn.benchmark = True
        with torch.device(self._device):
            self._flops = batch * self._count_flops(kind(1))
            self._model = kind(batch)
        self._model.compile_parts()
        self._optimizer = self._model.optimizer()
        self._scaler = torch.amp.GradScaler(
            self._device, _LOSS_SCALE, enabled=precision == "float16"
        )
        self()
        self._optimizer.zero_grad()
        torch.cuda.empty_cache()

    def start(self) -> None:
        """Does nothing: unlike those of `JaxStep`, the variables are already on the GPU."""

    def __call__(self) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(self._device, self._dtype):
            self._loss = self._model()
        self._scaler.scale(self._loss).backward()
        if self._clips:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def results(self) -> dict[str, float]:
        """Waits for the last step, and returns its loss, its FLOPs and whether it was applied."""
        applied = self._scaler.get_scale() >= (_LOSS_SCALE if self._scaler.is_enabled() else 1)
        return {"loss": self._loss.item(), "flops": self._flops, "applied": applied}

    def profile(self, steps: int) -> list[tuple[str, float]]:
        """Takes this many steps, and returns the name and seconds of each kernel on the GPU."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps):
                self()
            self.results()
        events = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
        return [(x.name, x.device_time / 1e6) for x in events if not x.is_user_annotation]

    def _count_flops(self, model: Any) -> int:
        # Fused attention would count the matmul that its backward pass repeats.
        plain = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
        with FlopCounterMode(display=False) as counter, plain:
            with torch.autocast(self._device, self._dtype):
                loss = model()
            loss.backward()
        return int(counter.get_total_flops())


def matmul_flops_per_second(precision: str) -> tuple[str, float]:
    """Returns the GPU's name, and its FLOP/s in a large matmul of random matrices."""
    size, repeats = 8192, 50
    a, b = torch.randn(2, size, size, device="cuda", dtype=getattr(torch, precision))
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    a @ b
    began.record()
    for _ in range(repeats):
        a @ b
    ended.record()
    ended.synchronize()
    return torch.cuda.get_device_name(), 2 * size**3 * repeats / began.elapsed_time(ended) * 1000
