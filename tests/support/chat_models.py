"""Chat templates in the formats of well-known model families, and tiny models that use them."""

import torch
import transformers
from real_servers import save_llama

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}"
    "{% if loop.last %}{{ '<think>\\n' + thought.strip() + '\\n</think>\\n\\n' }}{% endif %}{{ parts[-1] | trim }}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3 does, it lists the tools, and closes the reasoning in advance if `enable_thinking` is false.
SWITCHABLE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    + THINKING
    + "{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
# As DeepSeek-R1 and Qwen3's Thinking models do, it opens the reasoning in the prompt.
PRE_OPENED = THINKING + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
LLAMA_2 = (
    "{% set has_system = messages[0].role == 'system' %}{% for m in messages if m.role != 'system' %}"
    "{% set head = '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' if has_system and loop.first else '' %}"
    "{% if m.role == 'user' %}{{ bos_token }}[INST] {{ (head + m.content) | trim }} [/INST]"
    "{% else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}"
)
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{% if loop.first %}Today: {{ strftime_now('%d %b %Y') }}\n{% endif %}{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    "<start_of_turn>{{ m.role.replace('assistant', 'model') }}\n{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
# For each family: its style of tokenizer, its template, and its special tokens, the last of which ends a reply.
FAMILIES = {
    "chatml": ("byte-level", CHATML, ["<|im_start|>", "<|im_end|>"]),
    "thinking": ("byte-level", THINKING, ["<|im_start|>", "<|im_end|>"]),
    "llama-2": ("sentencepiece", LLAMA_2, ["</s>"]),
    "llama-3": ("byte-level", LLAMA_3, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]),
    "gemma": ("sentencepiece", GEMMA, ["<start_of_turn>", "<end_of_turn>"]),
    "mistral": ("sentencepiece", MISTRAL, ["[INST]", "[/INST]", "</s>"]),
}


def make_conversation(*texts, system=None):
    """Return alternating user and assistant messages with `texts`, after an optional `system` message."""
    system_messages = [{"role": "system", "content": system}] if system else []
    return system_messages + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def make_chat_prefix(question, reply, prefill_length=0):
    """Return a prefix file line for a conversation, with the first `prefill_length` characters of `reply` prefilled."""
    messages = make_conversation(question, reply[:prefill_length]) if prefill_length else make_conversation(question)
    return {
        "messages": messages,
        "text": f"{question}\n\n{reply[:prefill_length]}",
        "continuation": reply[prefill_length:],
        "copies": 1,
    }


def save_chat_model(directory, family, trained_tokenizers):
    """Save a Llama with random weights. Its EOS token ends a turn only if that is so in `family`."""
    style, template, special_tokens = FAMILIES[family]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(trained_tokenizers[style]))
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"] if family == "thinking" else [])
    tokenizer.save_pretrained(directory)
    save_llama(directory, directory / "tokenizer.json")
    (directory / "chat_template.jinja").write_text(template)
    return directory


def train_chat_model(directory, conversations, texts=()):
    """Train a tiny model to memorize `conversations`, and `texts` without the chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(directory, initializer_range=0.05, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    rows = [tokenizer.apply_chat_template(conversation, return_dict=False) for conversation in conversations]
    rows += [tokenizer.encode(text + tokenizer.eos_token) for text in texts]
    memorize_rows(model, tokenizer, rows)
    model.save_pretrained(directory)
    return directory


def memorize_rows(model, tokenizer, rows):
    """Train `model` on rows of token ids."""
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        model(batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
