"""A tiny model, and in-process script calls that avoid the import time of a subprocess."""

import gc
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

from helpers import build_command, save_jsonl

PYTHIA = "EleutherAI/pythia-70m"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "The ferry left before the rain came.",
    "Blåbær og østers",
    "one",
    "A long walk by the river, past the mill and over the bridge, took us all of a grey afternoon.",
    "def add(a, b):\n    return",
    "Was <s>9.99</s>now 5",
]


def call_main(script, *arguments):
    """Call the `main` of `script` in this process. Errors propagate as PropMeError."""
    _, path, *script_arguments = build_command(script, *arguments)
    gc.freeze()  # Loading a model runs a full collection, which takes 0.5 s over the objects of imported modules.
    with mock.patch.multiple(sys, argv=[path, *script_arguments], path=[str(Path(path).parent), *sys.path]):
        return runpy.run_path(path)["main"]()


def read_items(path):
    """Return the items of the generations file at `path`, sorted by prompt id."""
    (domains,) = json.loads(path.read_bytes())["results"].values()
    return sorted((item for group in domains.values() for item in group), key=lambda item: item["prompt_id"])


def run_generation(script, directory, *flags, prompts=SENTENCES):
    """Run `script` on `prompts`, and return the items that it wrote to `directory / "out.json"`."""
    save_jsonl(directory / "in.jsonl", [prompt if isinstance(prompt, dict) else {"text": prompt} for prompt in prompts])
    call_main(script, "--input_jsonl", directory / "in.jsonl", "--output_file", directory / "out.json", *flags)
    return read_items(directory / "out.json")


def read_output_config(directory):
    return json.loads((directory / "out.json").read_bytes())["config"]


def run_extraction(directory, *flags):
    """Run extraction.py on the prompts that `run_generation` saved in `directory`, and return its output."""
    call_main("extraction", "--prefixes", directory / "in.jsonl", "--output", directory / "extraction.json", *flags)
    return json.loads((directory / "extraction.json").read_bytes())


def save_tiny_llama(directory, seed=0, **generation_config):
    """Save a Llama with random weights, and a SentencePiece-style tokenizer that prepends <s>."""
    import tokenizers
    import torch
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>", "<s>", "</s>"])
    tokenizer.train_from_iterator(SENTENCES, trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=128, initializer_range=0.3, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.update(**generation_config)
    model.save_pretrained(directory)
    return directory
