import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def default_configuration():
    """Tests see what users see, and nothing may change it."""
    yield
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_default_matmul_precision is None


@pytest.fixture
def compilations():
    """A list that grows by one name whenever XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
