"""Choose the next token greedily, or by temperature, top-k and top-p sampling.

A token is in the nucleus if all more probable tokens sum to less than `top_p`, so tied tokens are treated equally.
"""

import math
import random
from collections.abc import Sequence

import torch

from propme.config.generation import DecodingSettings
from propme.errors import PropMeError
from propme.generation.local.memory import upload_tensor

NON_FINITE_TOKEN = -1  # The result of `choose_tokens` for a row whose highest logit is not finite.
_CPU_CHUNK_LOGITS = 1 << 19  # Sampling reads the logits many times, so a chunk should fit the CPU's cache.


class NonFiniteLogitsError(PropMeError):
    """After an overflow a model generates only token 0, and so would appear to leak nothing."""

    def __init__(self) -> None:
        super().__init__("the model's logits are not finite, as after a half-precision overflow; try --dtype float32")


def check_finite(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Return `scores`, or raise NonFiniteLogitsError if the maximum of a row is not finite."""
    if not scores.amax(-1).isfinite().all():
        raise NonFiniteLogitsError
    return scores


def apply_top_k(scores: torch.Tensor, top_k: int) -> torch.Tensor:
    """Return `scores` with -inf for each token that scores below the `top_k` best. A `top_k` of 0 masks nothing."""
    if not 0 < top_k < scores.shape[-1]:
        return scores
    return scores.masked_fill(scores < scores.topk(top_k).values[..., -1:], -math.inf)


def find_greedy_tokens(logits: torch.Tensor) -> torch.Tensor:
    """Return the index of each row's first highest logit. On a CPU, only NumPy's argmax is vectorized."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def choose_tokens(logits: torch.Tensor, rngs: Sequence[random.Random], decoding: DecodingSettings) -> torch.Tensor:
    """Return a token id or NON_FINITE_TOKEN for each row of `logits`. Sampling uses that row's entry of `rngs`."""
    if decoding.do_sample:
        step = max(_CPU_CHUNK_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
        chunks = [slice(start, start + step) for start in range(0, len(logits), step)]
        tokens = torch.cat([_sample_tokens(logits[chunk], rngs[chunk], decoding) for chunk in chunks])
    else:
        tokens = find_greedy_tokens(logits)
    return torch.where(logits.amax(-1).isfinite(), tokens, NON_FINITE_TOKEN)


def _sample_tokens(logits: torch.Tensor, rngs: Sequence[random.Random], decoding: DecodingSettings) -> torch.Tensor:
    """Return one token id per row of `logits`, by top-p rejection sampling.

    Sorting the vocabulary takes longer on a CPU than a small model's forward pass. Instead, sample from all tokens.
    If the sample is outside the nucleus, so is every less probable token: mask them and sample again.
    """
    probs = (apply_top_k(logits.float(), decoding.top_k) / decoding.temperature).softmax(-1)
    tokens = torch.empty(len(probs), dtype=torch.long, device=probs.device)
    rows = torch.arange(len(probs))
    while len(rows):
        cumulative = probs.cumsum(-1)
        # The factor is in (0, 1], so a token with probability 0 is never the first to reach the threshold.
        factors = upload_tensor(torch.tensor([1 - rngs[row].random() for row in rows.tolist()]), probs.device)
        thresholds = factors[:, None] * cumulative[:, -1:]
        sampled_ids = torch.searchsorted(cumulative, thresholds).clamp_(max=probs.shape[1] - 1)
        tokens[upload_tensor(rows, probs.device)] = sampled_ids[:, 0]
        if decoding.top_p == 1:
            break
        probs *= torch.gt(probs, probs.gather(1, sampled_ids), out=cumulative)
        is_outside_nucleus = probs.sum(-1) >= decoding.top_p
        rows, probs = rows[is_outside_nucleus.cpu()], probs[is_outside_nucleus]
    return tokens
