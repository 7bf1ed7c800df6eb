"""Runtime support for rewritten code, where plain torch has no safe form."""

try:
    from .casts import (
        float_function,
        half_function,
        promote_function,
        register_float_function,
        register_half_function,
        register_promote_function,
    )
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "ampmigrate.compat needs PyTorch 2.4 or later. Install it with: pip install 'torch>=2.4'",
        name="torch",
    ) from None

__all__ = [
    "float_function",
    "half_function",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
]
