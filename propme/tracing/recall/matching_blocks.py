"""The matching blocks of two word sequences, identical to those of `difflib.SequenceMatcher(autojunk=False)`.

difflib selects the longest common substring, the earliest on ties, and recurses on both sides of it (Ratcliff and
Obershelp 1988). Each block costs time proportional to the number of equal word pairs, which adds up to hours on
repetitive text. Here a suffix automaton (Blumer et al. 1985) finds all blocks of one length in a single linear pass.
"""

from typing import Any

import numpy as np

from propme.runtime.jit import inline, kernel
from propme.runtime.sorting import sort_indices

QUERY_START, QUERY_END, DOC_START, DOC_END, MATCHED = range(5)  # Column indices of a block row.

# A state represents the substrings with the same set of end positions. `max_length` is their maximum length, `link` is
# the suffix link, and `last_edge` is the head of the linked list of outgoing edges.
_STATE = np.dtype([(name, np.int32) for name in ("max_length", "link", "last_edge")])
# Edges are stored in a hash table keyed by (state, word). `next_slot` is the next slot in the state's edge list.
_EDGE = np.dtype([(name, np.int32) for name in ("state", "word", "target", "next_slot")])
_ROOT, _NONE = 0, -1
_OUT_OF_VOCABULARY = -1  # The automaton's symbol for word id 0, which never matches.


@inline
def _find_slot(edges: Any, state: int, word: int) -> int:
    """Return the slot of edge (`state`, `word`), or the empty slot (word 0) where linear probing ends."""
    slot = (state * 0x9E3779B1 + word * 0x85EBCA6B >> 13) & (len(edges) - 1)
    while edges[slot].word != 0 and (edges[slot].word != word or edges[slot].state != state):
        slot = (slot + 1) & (len(edges) - 1)
    return slot


@inline
def _add_edge(states: Any, edges: Any, state: int, word: int, target: int) -> None:
    slot = _find_slot(edges, state, word)
    edge = edges[slot]
    edge.state, edge.word, edge.target, edge.next_slot = state, word, target, states[state].last_edge
    states[state].last_edge = slot


@inline
def _set_state(state: Any, max_length: int, link: int) -> None:
    state.max_length, state.link, state.last_edge = max_length, link, _NONE


@inline
def _find_maximum(values: np.ndarray) -> int:
    """Return the largest of the non-negative `values`. Loading a kernel that calls `values.max()` imports scipy."""
    maximum = 0
    for value in values:
        maximum = max(maximum, value)
    return maximum


@inline
def _build_automaton(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the states (_STATE array) and edges (_EDGE hash table) of the suffix automaton of `words`.

    words: int32[n] word ids. Consecutive zeros are collapsed into one symbol.
    """
    slot_count = 8
    while slot_count < 4 * len(words):  # The automaton has at most 3n edges and 2n states.
        slot_count *= 2
    states: Any = np.empty(2 * len(words) + 1, _STATE)
    edges: Any = np.zeros(slot_count, _EDGE)
    _set_state(states[_ROOT], 0, _NONE)
    last, state_count = _ROOT, 1
    for position, word_id in enumerate(words):
        if word_id == 0 and (position == 0 or words[position - 1] == 0):
            continue
        word = word_id if word_id else _OUT_OF_VOCABULARY
        state, last, state_count = last, state_count, state_count + 1
        _set_state(states[last], states[state].max_length + 1, _ROOT)
        while state != _NONE and edges[_find_slot(edges, state, word)].word == 0:
            _add_edge(states, edges, state, word, last)
            state = states[state].link
        if state == _NONE:
            continue
        target = edges[_find_slot(edges, state, word)].target
        if states[target].max_length == states[state].max_length + 1:
            states[last].link = target
            continue
        # Split `target`: its shorter substrings now have one more end position than its longer ones.
        clone, state_count = state_count, state_count + 1
        _set_state(states[clone], states[state].max_length + 1, states[target].link)
        slot = states[target].last_edge
        while slot != _NONE:
            _add_edge(states, edges, clone, edges[slot].word, edges[slot].target)
            slot = edges[slot].next_slot
        while state != _NONE and edges[_find_slot(edges, state, word)].target == target:
            edges[_find_slot(edges, state, word)].target = clone
            state = states[state].link
        states[target].link = states[last].link = clone
    return states[:state_count], edges


@inline
def _compute_matching_statistics(
    states: Any, edges: Any, has_word: np.ndarray, words: np.ndarray, max_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the length and state (both int32[n]) of the longest automaton match that ends at each of `words`.

    Lengths are capped at `max_length`. Two matches of equal length are equal if their states are.

    states, edges: the result of `_build_automaton`.
    has_word: bool[vocabulary + 1] whether the automaton contains each word id.
    words: int32[n] word ids.
    """
    lengths, match_states = np.empty(len(words), np.int32), np.empty(len(words), np.int32)
    state = length = _ROOT
    for position, word in enumerate(words):
        if not has_word[word]:
            state = length = _ROOT
        else:
            edge = edges[_find_slot(edges, state, word)]
            while edge.word == 0:
                state = states[state].link
                length, edge = states[state].max_length, edges[_find_slot(edges, state, word)]
            state, length = edge.target, min(length + 1, max_length)
            if states[states[state].link].max_length >= length:
                state = states[state].link
        lengths[position], match_states[position] = length, state
    return lengths, match_states


@inline
def _find_longest_blocks(query_words: np.ndarray, doc_words: np.ndarray) -> tuple[list[tuple[int, int]], int]:
    """Return the (query start, document start) of each longest matching block, in order, and their length.

    query_words, doc_words: non-empty int32 word ids, as in `find_matching_blocks`.
    """
    # Index the shorter sequence: inserting a word costs several times as much as looking it up.
    is_query_shorter = len(query_words) <= len(doc_words)
    shorter, longer = (query_words, doc_words) if is_query_shorter else (doc_words, query_words)
    states, edges = _build_automaton(shorter)
    has_word = np.zeros(max(_find_maximum(query_words), _find_maximum(doc_words)) + 1, np.bool_)
    for word in shorter:
        has_word[word] = word != 0
    longer_statistics = _compute_matching_statistics(states, edges, has_word, longer, len(shorter))
    block_length = _find_maximum(longer_statistics[0])
    starts = [(0, 0)][:0]
    if block_length == 0:
        return starts, 0
    shorter_statistics = _compute_matching_statistics(states, edges, has_word, shorter, block_length)
    query_lengths, query_states = shorter_statistics if is_query_shorter else longer_statistics
    doc_lengths, doc_states = longer_statistics if is_query_shorter else shorter_statistics
    # For each state, a linked list of the document positions where a match of `block_length` starts, ascending.
    first_start, next_start = np.full(len(states), _NONE, np.int32), np.empty(len(doc_words), np.int32)
    for end in range(len(doc_words), block_length - 1, -1):
        if doc_lengths[end - 1] == block_length:
            state = doc_states[end - 1]
            next_start[end - block_length], first_start[state] = first_start[state], end - block_length
    start = doc_end = 0
    while start + block_length <= len(query_words):
        state = query_states[start + block_length - 1]
        while _NONE < first_start[state] < doc_end:
            first_start[state] = next_start[first_start[state]]
        if first_start[state] == _NONE or query_lengths[start + block_length - 1] < block_length:
            start += 1
        else:
            starts.append((start, first_start[state]))
            start, doc_end = start + block_length, first_start[state] + block_length
    return starts, block_length


@kernel
def find_matching_blocks(query_words: np.ndarray, doc_words: np.ndarray) -> np.ndarray:
    """Return int64[blocks, 5]: (QUERY_START, QUERY_END, DOC_START, DOC_END, MATCHED) rows in query order.

    query_words: int32[n] word ids, starting at 1.
    doc_words: int32[m] word ids; 0 for a word that is not in the query.
    """
    blocks, block_count = np.empty((len(query_words), 5), np.int64), 0
    gaps = [(0, len(query_words), 0, len(doc_words))]
    while gaps:
        low, high, doc_low, doc_high = gaps.pop()
        if low == high or doc_low == doc_high:
            continue
        starts, block_length = _find_longest_blocks(query_words[low:high], doc_words[doc_low:doc_high])
        previous_end, previous_doc_end = low, doc_low
        for offset, doc_offset in starts:
            start, doc_start = low + offset, doc_low + doc_offset
            if block_length > 1:  # If the longest block has length 1, the gaps contain no matches.
                gaps.append((previous_end, start, previous_doc_end, doc_start))
            previous_end, previous_doc_end = start + block_length, doc_start + block_length
            for column, value in enumerate((start, previous_end, doc_start, previous_doc_end, block_length)):
                blocks[block_count, column] = value
            block_count += 1
        if block_length > 1:
            gaps.append((previous_end, high, previous_doc_end, doc_high))
    sorted_blocks = np.empty((block_count, 5), np.int64)
    for row, block in enumerate(sort_indices(blocks[:block_count, QUERY_START])):
        for column in range(5):
            sorted_blocks[row, column] = blocks[block, column]
    return sorted_blocks
