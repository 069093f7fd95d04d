"""With TRITON_INTERPRET set, SGLang speculates with its own Triton kernels, interpreted."""

import os

TREE = "sglang.kernels.ops.speculative.spec_tree"


def choose_platform():
    return "interpreted_platform.Interpreted" if os.environ.get("TRITON_INTERPRET") else None


def choose_kernels():
    if not choose_platform():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{TREE}.build_tree_kernel_efficient_func", _build, HookType.REPLACE)
    HookRegistry.register(f"{TREE}.verify_tree_greedy_func", _verify, HookType.REPLACE)


def _build(*arguments):
    from sglang.kernels.ops.speculative.spec_tree import sgl_build_tree_kernel_triton

    sgl_build_tree_kernel_triton(*arguments)


def _verify(**arguments):
    from sglang.kernels.ops.speculative.spec_tree import verify_tree_greedy_triton

    verify_tree_greedy_triton(**arguments)
    return arguments["predicts"], arguments["accept_index"], arguments["accept_token_num"]


def recorder(config):
    """A forward hook that appends a module's output to a file, as a line of JSON."""
    import json
    from pathlib import Path

    def hook(_, __, output):
        tensor = getattr(output, "next_token_logits", output)
        tensor = tensor[0] if isinstance(tensor, tuple) else tensor
        if tensor is not None:
            with Path(config["path"]).open("a") as file:
                print(json.dumps(tensor.tolist()), file=file)

    return hook
