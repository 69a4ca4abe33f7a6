import pytest


@pytest.fixture
def report(request):
    """Return a function that adds a line to the summary that `make soak` prints."""
    return lambda text: request.node.user_properties.append(("figure", text))
