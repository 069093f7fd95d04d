"""A tiny random verifier with a real tokenizer and chat template, and chats to feed it."""

import json
import random

_TEXT = (
    "the a river stone bird light cold warm green old runs sings falls waits over under near and "
    "but why how what tell me about please morning city road tea book small"
)
WORDS = _TEXT.split()

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

VOCABULARY = 384


def conversations(count, seed=0):
    """Chats of one to three exchanges and mixed lengths, all with the same system prompt."""
    rng = random.Random(seed)

    def say(role, most):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(2, most)))}

    rows = []
    for number in range(count):
        messages = [{"role": "system", "content": "tell me about the old city and the river road"}]
        for _ in range(rng.randint(1, 3)):
            messages += [say("user", 8), say("assistant", 20)]
        rows.append({"id": f"chat-{number}", "messages": messages})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,  # Real models pad their vocabularies too.
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([_TEXT, "system\nuser\nassistant\n"] * 2, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHATML,
    )


def save_verifier(folder, model_type="llama", seed=0, **overrides):
    """Eight blocks of width 64, in float32, with norm weights that are not all one."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | overrides))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
