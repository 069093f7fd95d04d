"""EAGLE-3: one block that turns a state and the next token into the state after it."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor, nn

from ..batch import Batch
from ..losses import Score, Teacher
from .attention import Anchors, Attention, KeysValues
from .base import Choose, Context, Drafter, Proposal, is_long
from .config import DrafterConfig, Positive
from .layers import MLP, RMSNorm, favour_deepest_tap, linear


class Eagle3Config(DrafterConfig, frozen=True, kw_only=True):
    unroll_steps: Positive = 3
    step_decay: Annotated[float, msgspec.Meta(gt=0)] = 0.8
    fc_norm: bool = True
    """One norm for each tap, before they are fused."""
    norm_output: bool = True
    """Feed the normed state to the next step."""
    norm_before_fc: bool = False
    """One norm over all the taps."""
    norm_before_residual: bool = False
    """Add attention to the normed state. SGLang ignores this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_hidden_layers != 1:
            raise ValueError("EAGLE-3 has one layer")
        if self.fc_norm and self.norm_before_fc:
            raise ValueError("norm_before_fc needs fc_norm to be false")


class Eagle3Block(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(width, eps)
        self.hidden_norm = RMSNorm(width, eps)
        self.self_attn = Attention(
            config, 2 * width, window=config.window(0), causal=True, head_norms=False
        )
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = MLP(config)
        self.norm_before_residual = config.norm_before_residual

    def read(self, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual that its output is added to."""
        normed = self.hidden_norm(state)
        both = torch.cat([self.input_layernorm(embedded), normed], dim=-1)
        return both, normed if self.norm_before_residual else state


class Eagle3(Drafter[Eagle3Config]):
    config_class = Eagle3Config
    narrows_vocabulary = True

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config)
        width, taps, eps = config.hidden_size, len(config.taps), config.rms_norm_eps
        self.input_norm = RMSNorm(taps * width, eps) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in range(taps * config.fc_norm))
        self.fc = linear(taps * width, width)
        self.midlayer = Eagle3Block(config)

    @property
    def depth(self) -> int:
        return self.config.unroll_steps

    def initialise(self) -> None:
        super().initialise()
        favour_deepest_tap(self.fc)
        attention = self.midlayer.self_attn
        # The next token gets in only through attention, so each row starts out attending to itself.
        keys = attention.k_proj.weight.mul_(2).unflatten(0, (-1, self.config.head_dim))
        share = self.config.num_attention_heads // len(keys)
        attention.q_proj.weight.copy_(keys.repeat_interleave(share, dim=0).flatten(0, 1))

    def context_kv(self, taps: Tensor, following: Tensor, positions: Tensor) -> Context:
        return [self._context(self._fuse(taps), following, positions)]

    def unroll(self, batch: Batch, rows: Tensor) -> Tensor:
        """[A, depth, H]. Step k reads the data's token at anchor + k, and predicts the next."""
        anchors = Anchors.within(batch, rows)
        if is_long(batch):
            (context,), state = self.context_of(batch), self._fuse(batch.taps[rows - 1])
        else:  # The fused taps serve twice.
            fused = self._fuse(batch.taps)
            context = self._context(fused, batch.input_ids.roll(-1), batch.positions)
            state = fused[rows - 1]
        own, outputs = None, []
        for tokens in batch.input_ids[batch.rows_from(rows, self.depth)].unbind(1):
            state, normed, own = self._step(state, tokens, anchors, context, own)
            outputs.append(normed)
        return torch.stack(outputs, dim=1)

    def loss(self, batch: Batch, teacher: Teacher) -> Score:
        drafted = self.unroll(batch, batch.anchors)
        weights = self.config.step_decay ** torch.arange(self.depth, device=drafted.device)
        return teacher.score(drafted, self.lm_head.weight, batch, batch.anchors, weights)

    def propose(
        self, context: Context, taps: Tensor, anchor: Tensor, count: int, choose: Choose
    ) -> Proposal:
        self.check_context(context)
        anchors = Anchors.after(context[0])
        state, own, tokens = self._fuse(taps), None, [anchor]
        for _ in range(count):
            state, normed, own = self._step(state, tokens[-1], anchors, context[0], own)
            tokens.append(choose(self.logits(normed)))
        return Proposal(torch.cat(tokens[1:]))

    def _fuse(self, taps: Tensor) -> Tensor:
        self.check_taps(taps)
        if self.fc_norm:
            pairs = zip(self.fc_norm, taps.unbind(-2), strict=True)
            taps = torch.stack([norm(tap) for norm, tap in pairs], dim=-2)
        dtype = self.fc.weight.dtype
        fused: Tensor = self.fc(self.input_norm(taps.flatten(-2)).to(dtype))
        return fused.to(dtype)

    def _context(self, fused: Tensor, following: Tensor, positions: Tensor) -> KeysValues:
        both, _ = self.midlayer.read(fused, self.embed(following))
        return self.midlayer.self_attn.keys_values(both, positions)

    def _step(
        self,
        state: Tensor,  # [A, H]
        tokens: Tensor,  # [A]
        anchors: Anchors,
        context: KeysValues,
        own: KeysValues | None,
    ) -> tuple[Tensor, Tensor, KeysValues]:
        """The next state, what the head reads, and the drafts' own keys so far."""
        block = self.midlayer
        both, residual = block.read(state[:, None], self.embed(tokens)[:, None])
        if own is None:
            # The first step repeats the row before the anchor, whose key is in the context.
            positions = anchors.positions[:, None] - 1
            own = KeysValues(
                *(part.new_empty(len(anchors), 0, *part.shape[1:]) for part in context)
            )
        else:
            positions = anchors.positions[:, None] + own.keys.shape[1]
            own = own.followed_by(block.self_attn.keys_values(both, positions))
        state = (residual + block.self_attn(both, positions, anchors, context, own))[:, 0]
        state = state + block.mlp(block.post_attention_layernorm(state))
        normed = self.norm(state)
        return normed if self.config.norm_output else state, normed, own
