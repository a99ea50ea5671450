"""Tiny models that the generation tests share. A test that changes one must copy it first."""

import functools
import gc
import ssl

import pytest
from chat_models import save_chat_model
from generation_helpers import save_tiny_llama
from real_servers import save_llama


@pytest.fixture(autouse=True)
def frozen_heap():
    """Exclude existing objects from the full garbage collection that precedes each model load."""
    gc.freeze()
    yield
    gc.collect()


_create_shared_ssl_context = functools.cache(ssl.create_default_context)


@pytest.fixture(autouse=True)
def shared_ssl_context(monkeypatch):
    """Parse the system's CA certificates once, instead of for each connection to a server."""
    monkeypatch.setattr(ssl, "create_default_context", _create_shared_ssl_context)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A Llama with a SentencePiece-style tokenizer that prepends <s>."""
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def byte_level_llama(tmp_path_factory, byte_level):
    return save_llama(tmp_path_factory.mktemp("byte_level_llama"), byte_level)


@pytest.fixture(scope="session")
def get_chat_model(tmp_path_factory, trained_tokenizers):
    """A function from a key of FAMILIES to an untrained model with that family's template."""
    return functools.cache(lambda family: save_chat_model(tmp_path_factory.mktemp(family), family, trained_tokenizers))
