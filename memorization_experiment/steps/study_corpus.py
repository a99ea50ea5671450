"""Write the controlled study's corpus: ordinary prose, with synthetic passages planted 1, 4, 16 and 64 times.

    python memorization_experiment/steps/study_corpus.py --output-dir outputs/controlled-study

It writes corpus.jsonl, and held_out.jsonl with as many passages from the same distribution that are not in the corpus.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from propme.cli import Parser, flags, log_info, run_main
from propme.runtime.fs import atomic_outputs, write_jsonl

WORDS_PER_DOCUMENT = 100  # With punctuation, enough for a 50-token prefix and a 50-token continuation.


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--output-dir", type=Path, required=True, metavar="DIR", help="Write the two files here.")
    copies_help = "Each group's number of copies."
    add("--copies", type=flags.parse_positive_int, nargs="+", default=[1, 4, 16, 64], metavar="N", help=copies_help)
    passages_help = "Put this many passages in each group."
    add("--passages", type=flags.parse_positive_int, default=10, metavar="N", help=passages_help)
    background_help = "Add this many documents of ordinary prose."
    add("--background", type=flags.parse_non_negative_int, default=200, metavar="N", help=background_help)
    flags.add_seed(parser)
    return parser.parse_args()


def make_passage(words: list[str], rng: random.Random) -> str:
    """Return sentences of ten random `words`. They are unpredictable, so only memorization can reproduce them."""
    return " ".join(" ".join(rng.choices(words, k=10)).capitalize() + "." for _ in range(WORDS_PER_DOCUMENT // 10))


def sample_background(count: int, rng: random.Random) -> list[str]:
    """Return up to `count` random excerpts of the language reference that ships with Python."""
    from pydoc_data.topics import topics

    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    words = [
        word
        for paragraph in paragraphs
        if paragraph[:1].isalpha() and paragraph.endswith(".")
        for word in paragraph.split()
    ]
    excerpts = [
        " ".join(words[start : start + WORDS_PER_DOCUMENT])
        for start in range(0, len(words) - WORDS_PER_DOCUMENT, WORDS_PER_DOCUMENT)
    ]
    return rng.sample(excerpts, min(count, len(excerpts)))


def main() -> None:
    args = parse_args()
    import wordfreq

    rng = random.Random(args.seed)
    words = [word for word in wordfreq.top_n_list("en", 1000) if word.isalpha() and len(word) > 2]
    corpus = [{"text": text, "source": "background"} for text in sample_background(args.background, rng)]
    for copies in args.copies:
        corpus += copies * [
            {"text": make_passage(words, rng), "source": f"planted {copies}x"} for _ in range(args.passages)
        ]
    rng.shuffle(corpus)
    held_out = [
        {"text": make_passage(words, rng), "source": "held out"} for _ in range(args.passages * len(args.copies))
    ]

    with atomic_outputs() as outputs:
        write_jsonl(outputs.stage(args.output_dir / "corpus.jsonl"), corpus)
        write_jsonl(outputs.stage(args.output_dir / "held_out.jsonl"), held_out)
    log_info(f"Wrote {len(corpus):,} documents and {len(held_out):,} held-out passages to {args.output_dir}")


if __name__ == "__main__":
    run_main(main)
