"""Run one tool's match search or suffix sort in a separate process.

`find` prints the seconds that the searches alone took, and the 4 kB pages that they read from disk.
"""

import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from propme.readers.diagnostics import ReadDiagnostics
from propme.readers.records import read_json_lines
from propme.text.tokenizer import load_tokenizer

NO_PREFETCH: dict[str, Any] = {"ds_prefetch_depth": 0, "sa_prefetch_depth": 0, "od_prefetch_depth": 0}


def load_search_function(tool: str, index_directory: str) -> Callable[[np.ndarray], object]:
    """Return `tool`'s search function. A peer's is `attribute`, with mixed mode's filter and ten documents per span."""
    if tool == "propme":
        from propme import Index

        index = Index(index_directory)
        index.find_match_ends(np.zeros(0, np.uint32))  # Loads the kernel.
        return index.find_match_ends
    if tool == "fastgram":
        from fastgram.engine import GramEngine

        engine: Any = GramEngine(index_directory, eos_token_id=0, threads=1)
    else:
        from infini_gram.engine import InfiniGramEngine

        engine = InfiniGramEngine(
            index_directory, eos_token_id=0, **({} if tool == "infini-gram-prefetch" else NO_PREFETCH)
        )
    return lambda ids: engine.attribute(ids.tolist(), delim_ids=[], min_len=4, max_cnt=10, enforce_bow=False)


def time_search(tool: str, index_directory: str, texts_path: str, threads: str = "1", repeat_count: str = "1") -> None:
    strings = [record.fields["text"] for record in read_json_lines(Path(texts_path), ReadDiagnostics())]
    queries, search = load_tokenizer(index_directory).encode_batch(strings), load_search_function(tool, index_directory)
    for _ in range(int(repeat_count)):
        start_time, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
        with ThreadPoolExecutor(int(threads)) as executor:
            for _ in (map if threads == "1" else executor.map)(search, queries):
                pass
        seconds, after = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF)
    print(seconds, (after.ru_inblock - before.ru_inblock) // 8)


def sort_suffixes(tool: str, tokens_path: str, suffix_array_path: str) -> None:
    if tool == "propme":
        from propme.index.build.shards import write_suffix_array
        from propme.runtime.parallel import get_usable_cpu_count

        write_suffix_array(Path(tokens_path), Path(suffix_array_path), Path(os.devnull), 2, get_usable_cpu_count())
    elif tool == "tokengrams":
        import tokengrams

        tokengrams.MemmapIndex.build(tokens_path, suffix_array_path, vocab=2**16)
    else:
        import pydivsufsort

        order = pydivsufsort.divsufsort(np.fromfile(tokens_path, np.uint8))
        order[order % 2 == 0].tofile(suffix_array_path)


if __name__ == "__main__":
    (time_search if sys.argv[1] == "find" else sort_suffixes)(*sys.argv[2:])
