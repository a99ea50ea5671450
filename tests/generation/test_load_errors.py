"""Selection of the hint for a model load failure."""

from propme.generation.load_errors import ModelLoadError, get_load_hint


def test_own_error_supplies_hint_regardless_of_message():
    message = "size mismatch"
    assert get_load_hint(ModelLoadError(message, "expected hint")) == "expected hint"
    assert "weights do not fit the model" in get_load_hint(RuntimeError(message))
