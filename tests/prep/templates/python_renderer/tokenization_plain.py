from transformers import PreTrainedTokenizerFast


class CodeRendered(PreTrainedTokenizerFast):
    """Has no Jinja template: the chat format is in code."""

    def apply_chat_template(
        self, conversation, tools=None, tokenize=True, add_generation_prompt=False, **_
    ):
        text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>" for m in conversation)
        text += "<|im_start|>assistant\n" * add_generation_prompt
        return self.encode(text, add_special_tokens=False) if tokenize else text
