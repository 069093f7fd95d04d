"""Small tokenizers of the two families, trained so that they merge across turns' edges."""

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

from .tiny import WORDS

_TEXTS = [
    " ".join(WORDS),
    "system\nuser\nassistant\n\n\n  a\n\nb\n c.\n\n: x",
    "User: a\nAssistant: b",
] * 3


def byte_level(special_tokens=()):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(
        _TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    return _finished(bpe, special_tokens)


def sentencepiece(special_tokens=(), *, legacy=False):
    """Puts a space before the text, or with `legacy` before each stretch between special tokens."""
    bpe = Tokenizer(models.BPE(byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace()
    single_bytes = [f"<0x{byte:02X}>" for byte in range(256)]
    bpe.train_from_iterator(
        _TEXTS, trainers.BpeTrainer(special_tokens=single_bytes, show_progress=False)
    )
    bpe = Tokenizer(bpe.model)  # Keeps the bytes in the vocabulary, but not as added tokens.
    if legacy:
        bpe.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    bpe.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return _finished(bpe, special_tokens)


def _finished(bpe, special_tokens):
    """Like Llama's, they add BOS unless they are told not to."""
    tokens = ["<s>", "</s>", *special_tokens]
    bpe.add_special_tokens([AddedToken(token, normalized=False) for token in tokens])
    bpe.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", bpe.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")
