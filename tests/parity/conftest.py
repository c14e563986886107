import pytest


@pytest.fixture(autouse=True)
def answers_are_kept_by_test(both, request):
    """With its parameters in full, so that a changed request finds no old answer."""
    node = request.node
    parameters = node.callspec.params if hasattr(node, "callspec") else {}
    shown = ", ".join(f"{name}={value!r}" for name, value in sorted(parameters.items()))
    with both.record.of(f"{node.originalname}({shown})"):
        yield
