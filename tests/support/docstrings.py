"""Finds public names that have no help."""

import inspect
from types import GetSetDescriptorType


def undocumented(module):
    for name in module.__all__:
        value = getattr(module, name)
        if callable(value) and not value.__doc__:
            yield name
        for member in vars(value) if inspect.isclass(value) else ():
            found = inspect.getattr_static(value, member)
            is_code = inspect.isroutine(found) or isinstance(found, property | GetSetDescriptorType)
            if (
                is_code
                and not member.startswith("_")
                and not inspect.getdoc(getattr(value, member))
            ):
                yield f"{name}.{member}"
