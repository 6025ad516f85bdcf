"""Recommenders behind one interface. The module `vrec.methods.<name>` exposes its class as `METHOD`."""

import pkgutil
from importlib import import_module

from vrec.errors import SettingError
from vrec.methods.interface import Method

_SHARED = ("common", "interface")


def method_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name not in _SHARED)


def find_method(name: object) -> type[Method]:
    if name not in method_names():
        raise SettingError(f"method: {name!r} is not a method. Choose one of: {', '.join(method_names())}.")
    return import_module(f"{__name__}.{name}").METHOD
