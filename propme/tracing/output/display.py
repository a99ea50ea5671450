"""Format a trace for a terminal: its leaks, the generation with highlighted spans, and each span's documents."""

from collections.abc import Iterable

from propme.formats.results import Document, Leak, Span, Trace
from propme.runtime.terminal import escape_control_characters, to_single_line
from propme.tracing.output.masking import TraceMasker

_SPAN_STYLES = ((50, "1;30;48;5;209"), (20, "30;48;5;222"), (0, "30;48;5;153"))  # (minimum tokens, ANSI SGR parameters)
_MAX_DOCUMENTS_PER_SPAN, _CONTEXT_CHARS, _MAX_QUOTE_CHARS = 3, 50, 100


def add_displayed_secrets(traces: Iterable[Trace], masker: TraceMasker) -> None:
    """Add to `masker` the secrets in `traces` and in the document windows that `format_trace` displays."""
    for trace in traces:
        masker.add_trace(trace, *(document.text for span in trace.spans for document in _get_top_documents(span)))


def format_trace(trace: Trace, masker: TraceMasker, use_color: bool) -> str:
    """Return `trace` as terminal text. Unless `use_color` is set, spans are delimited by ⟦ and ⟧."""
    generation, leaks = masker.mask_generation(trace), trace.leaks
    lines = [f"{len(leaks)} leak(s)" if leaks else "No leak of a passage, a whole record or a secret"]
    for leak in leaks:
        lines += _format_leak(leak, generation, masker)
    lines += ["", _highlight_regions(trace, generation, use_color), ""]
    lines.append(f"{trace.tokens} tokens; longest copy {trace.longest_copy}; {_format_full_match(trace)}")
    for span in trace.spans:
        span_text = _truncate_middle(generation[span.char_start : span.char_end])
        quote = _highlight_span(span_text, span.span_length, use_color)
        lines += ["", f"{span.span_length} tokens, {span.count:,} occurrence(s): {quote}"]
        lines += [_format_document(document, span, quote, masker) for document in _get_top_documents(span)]
        if len(span.docs) > _MAX_DOCUMENTS_PER_SPAN:
            lines.append(f"  and {len(span.docs) - _MAX_DOCUMENTS_PER_SPAN} more document(s)")
    return "\n".join(lines)


def _format_leak(leak: Leak, generation: str, masker: TraceMasker) -> list[str]:
    description = to_single_line(leak.secret_kind) if leak.secret_kind else f"{leak.kind} of {leak.tokens} tokens"
    if leak.edit_share:
        description += f" with {leak.edit_share:.1%} of its words changed"
    documents = _format_document_count(leak.copies, leak.copies_is_lower_bound) if leak.has_document else "no document"
    return [
        f"  {description}, from {_format_title(leak, masker)}, in {documents}",
        f"    {_truncate_middle(generation[leak.char_start : leak.char_end])}",
    ]


def _format_full_match(trace: Trace) -> str:
    if not trace.full_match:
        return "no full match"
    documents = _format_document_count(trace.document_frequency, trace.document_frequency_is_lower_bound)
    return f"a full match, in {documents}"


def _format_document_count(count: int, is_lower_bound: bool) -> str:
    return f"at least {count} document(s)" if is_lower_bound else f"{count} document(s)"


def _get_top_documents(span: Span) -> list[Document]:
    return sorted(span.docs, key=lambda document: -document.nv_recall)[:_MAX_DOCUMENTS_PER_SPAN]


def _highlight_span(safe_text: str, token_count: int, use_color: bool) -> str:
    if not use_color:
        return f"⟦{safe_text}⟧"
    style = next(style for min_tokens, style in _SPAN_STYLES if token_count >= min_tokens)
    return "\n".join(f"\x1b[{style}m{line}\x1b[0m" for line in safe_text.split("\n"))


def _highlight_regions(trace: Trace, generation: str, use_color: bool) -> str:
    """Return `generation` with each region highlighted in the style of its longest span."""
    segments, previous_end = [], 0
    for region in trace.regions:
        max_span_length = next(span.span_length for span in trace.spans if region.start <= span.start < region.end)
        segments.append(escape_control_characters(generation[previous_end : region.char_start]))
        region_text = escape_control_characters(generation[region.char_start : region.char_end])
        segments.append(_highlight_span(region_text, max_span_length, use_color))
        previous_end = region.char_end
    return "".join(segments) + escape_control_characters(generation[previous_end:])


def _truncate_middle(text: str) -> str:
    text, half = " ".join(text.split()), _MAX_QUOTE_CHARS // 2
    return escape_control_characters(text if len(text) <= _MAX_QUOTE_CHARS else f"{text[:half]} … {text[-half:]}")


def _format_title(document: Document | Leak, masker: TraceMasker) -> str:
    label, source = masker.mask_cell(document.id), masker.mask_cell(document.source)
    return to_single_line(f"{label} ({source})" if source else str(label))


def _format_document(document: Document, span: Span, quote: str, masker: TraceMasker) -> str:
    line = f"  {_format_title(document, masker)}, nv-recall {document.nv_recall:.2f}"
    span_text = span.text.strip() or span.text
    start = document.text.find(span_text) if span_text else -1
    if start < 0:
        return line
    window = masker.mask_text(document.text)
    before, after = window[:start][-_CONTEXT_CHARS:], window[start + len(span_text) :][:_CONTEXT_CHARS]
    # The "|" sentinels prevent `to_single_line` from stripping a space next to the span.
    before, after = to_single_line(f"…{before}|")[:-1], to_single_line(f"|{after}…")[1:]
    return f"{line}\n    {before}{quote}{after}"
