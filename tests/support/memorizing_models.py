"""Tiny Llama models that are trained to memorize given token sequences."""

import tokenizers
import torch
import transformers


def save_byte_level_tokenizer(directory, texts, special_tokens, vocab_size=30_000, **options):
    """Train a byte-level BPE tokenizer on `texts`, save it with the transformers `options`, and return it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=alphabet, special_tokens=special_tokens
    )
    tokenizer.train_from_iterator(texts, trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(directory)
    return tokenizer


def create_llama(**config):
    """Return a two-layer Llama with seeded random weights. `config` overrides its sizes."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | config))


def train_on_batches(model, batches, optimizer, scheduler=None):
    """Take one step of `optimizer` for each tensor of token ids in `batches`."""
    for ids in batches:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
