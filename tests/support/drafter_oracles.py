"""Each drafter as its paper has it: one draft, one row and one head at a time."""

import torch
from torch.nn.functional import silu


class Oracle:
    def __init__(self, drafter):
        self.config, self.weights = drafter.config, drafter.state_dict()

    def linear(self, name, x):
        return self.weights[f"{name}.weight"] @ x

    def norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps) ** -0.5
        return x * scale * self.weights[f"{name}.weight"]

    def embed(self, token):
        return self.weights["embed_tokens.weight"][token]

    def heads(self, layer, kind, x, position):
        heads = self.linear(f"{layer}.self_attn.{kind}_proj", x).view(-1, self.config.head_dim)
        if f"{layer}.self_attn.{kind}_norm.weight" in self.weights:
            heads = self.norm(f"{layer}.self_attn.{kind}_norm", heads)
        if kind == "v":
            return heads
        half = self.config.head_dim // 2
        angles = position / self.config.rope_parameters["rope_theta"] ** (torch.arange(half) / half)
        turned = torch.complex(heads[:, :half], heads[:, half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=1)

    def attend(self, layer, x, position, seen, window):
        """`seen` holds (input, position) for each row that the query may see, window aside."""
        seen = [pair for pair in seen if window is None or abs(position - pair[1]) < window]
        keys, values = (torch.stack([self.heads(layer, kind, *p) for p in seen]) for kind in "kv")
        share = self.config.num_attention_heads // self.config.num_key_value_heads
        mixed = [
            (keys[:, head // share] @ query / len(query) ** 0.5).softmax(0)
            @ values[:, head // share]
            for head, query in enumerate(self.heads(layer, "q", x, position))
        ]
        return self.linear(f"{layer}.self_attn.o_proj", torch.cat(mixed))

    def mlp(self, layer, x):
        gate, up = (self.linear(f"{layer}.mlp.{name}_proj", x) for name in ("gate", "up"))
        return self.linear(f"{layer}.mlp.down_proj", silu(gate) * up)

    def with_mlp(self, layer, x):
        return x + self.mlp(layer, self.norm(f"{layer}.post_attention_layernorm", x))

    def convolved(self, name, side, slots, normed):
        if f"{name}.base_kernel" not in self.weights:
            return torch.stack(slots)
        base, out = (
            self.weights[f"{name}.base_kernel"][side],
            torch.zeros(len(slots), len(slots[0])),
        )
        for at, source in enumerate(normed):
            shifts = self.linear(f"{name}.kernel_projection", source).view(2, len(base), -1)[side]
            for back in range(min(len(base), at + 1)):
                shift = shifts[back].repeat_interleave(self.config.conv_group_size)
                out[at] += (base[back] + shift) * slots[at - back]
        return out


def eagle3(drafter, sample, anchor):
    """What the head reads at each step of the draft that starts from row anchor - 1."""
    it, tokens = Oracle(drafter), sample.input_ids

    def fused(row):
        taps = sample.taps[row]
        if it.config.fc_norm:
            taps = torch.stack([it.norm(f"fc_norm.{k}", tap) for k, tap in enumerate(taps)])
        taps = taps.flatten()
        return it.linear("fc", it.norm("input_norm", taps) if it.config.norm_before_fc else taps)

    def read(state, token):
        embedded = it.norm("midlayer.input_layernorm", it.embed(token))
        return torch.cat([embedded, it.norm("midlayer.hidden_norm", state)])

    row = anchor - 1
    seen = [(read(fused(earlier), tokens[earlier + 1]), earlier) for earlier in range(row)]
    state, outputs = fused(row), []
    for step in range(min(it.config.unroll_steps, len(tokens) - anchor)):
        x = read(state, tokens[row + 1 + step])
        seen.append((x, row + step))
        if it.config.norm_before_residual:
            state = it.norm("midlayer.hidden_norm", state)
        state = state + it.attend("midlayer", x, row + step, seen, it.config.sliding_window)
        state = it.with_mlp("midlayer", state)
        outputs.append(it.norm("norm", state))
        if it.config.norm_output:
            state = outputs[-1]
    return torch.stack(outputs)


def dflash(drafter, sample, anchor):
    """What the head reads at each slot that drafts. It serves DSpark and DFlash2 too."""
    it = Oracle(drafter)
    context = [
        (it.norm("hidden_norm", it.linear("fc", sample.taps[row].flatten())), row)
        for row in range(anchor)
    ]
    tokens = [sample.input_ids[anchor]] + [it.config.mask_token_id] * (it.config.block_size - 1)
    slots = [it.embed(token) for token in tokens]
    for number in range(it.config.num_hidden_layers):
        layer = f"layers.{number}"
        slides = bool(it.config.layer_types) and it.config.layer_types[number] != "full_attention"
        causal = slides if it.config.is_causal is None else it.config.is_causal
        window = it.config.sliding_window if slides else None
        normed = [it.norm(f"{layer}.input_layernorm", x) for x in slots]
        inputs = it.convolved(f"{layer}.attention_conv", 0, normed, normed)
        block, mixed = [(x, anchor + j) for j, x in enumerate(inputs)], []
        for j, (x, position) in enumerate(block):
            seen = context + (block[: j + 1] if causal else block)
            mixed.append(it.attend(layer, x, position, seen, window))
        slots = torch.stack(slots) + it.convolved(f"{layer}.attention_conv", 1, mixed, normed)
        normed = [it.norm(f"{layer}.post_attention_layernorm", x) for x in slots]
        fed = [it.mlp(layer, x) for x in it.convolved(f"{layer}.mlp_conv", 0, normed, normed)]
        slots = list(slots + it.convolved(f"{layer}.mlp_conv", 1, fed, normed))
    first = 0 if getattr(it.config, "sample_from_anchor", False) else 1
    return torch.stack([it.norm("norm", x) for x in slots[first:]])


dspark = dflash2 = dflash
