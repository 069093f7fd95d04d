"""Stands in for SGLang's compiled kernels, which it imports but never calls here."""

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} has no CPU build")

    return missing
