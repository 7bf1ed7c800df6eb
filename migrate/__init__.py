"""Rewrites NVIDIA apex.amp training code to torch.amp."""

# Loaded on first use, since the runtime half shares this package and must not import the rest.
_HOMES = {
    "ConfigurationError": "configuration",
    "Finding": "results",
    "SetupResult": "results",
    "SourceMigration": "api",
    "TreeMigration": "api",
    "WriteError": "sources",
    "rewrite_source": "api",
    "rewrite_tree": "api",
}

__all__ = [
    "ConfigurationError",
    "Finding",
    "SetupResult",
    "SourceMigration",
    "TreeMigration",
    "WriteError",
    "rewrite_source",
    "rewrite_tree",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import SourceMigration, TreeMigration, rewrite_source, rewrite_tree
    from .configuration import ConfigurationError
    from .results import Finding, SetupResult
    from .sources import WriteError
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
