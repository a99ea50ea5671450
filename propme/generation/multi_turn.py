"""Complete prefixes of documents with chat special tokens, whose target continuation may span several turns."""

from propme.config.generation import DecodingSettings
from propme.generation.backend import Backend, Completion, GenerationTask


def extend_completion_across_turns(
    task: GenerationTask, completion: Completion, backend: Backend, decoding: DecodingSettings
) -> Completion:
    """Resume decoding after each end-of-turn token, as long as the output matches `task.target_ids`.

    Return the extended completion if it reproduces the entire target, and otherwise `completion`.
    """
    tokenizer, target_ids = backend.tokenizer, list(task.target_ids)
    if not tokenizer or task.prompt.messages:
        return completion
    end_positions = [position for position, token_id in enumerate(target_ids) if token_id in tokenizer.end_ids]
    exceeds_limit = len(target_ids) > task.get_token_limit(decoding)
    if not end_positions or completion.filtered or decoding.num_beams > 1 or exceeds_limit:
        return completion
    text = completion.text
    for end_position in end_positions:
        if text != tokenizer.decode(target_ids[:end_position]):
            return completion
        output_ids = target_ids[: end_position + 1]
        text = tokenizer.decode(output_ids)
        if len(output_ids) < len(target_ids):
            next_turn_task = task._replace(
                prompt=task.prompt._replace(text=task.prompt.text + text),
                prompt_ids=task.prompt_ids + output_ids,
                seed=task.seed ^ len(output_ids),
                limit_override=len(target_ids) - len(output_ids),
            )
            [[next_completion]] = backend.generate_completions([next_turn_task], decoding, 1)
            if next_completion.filtered:
                return next_completion
            text += next_completion.text
    if text != tokenizer.decode(target_ids):
        return completion
    if task.conversation and task.prompt.continuation:  # TRL allows the end token's text in a completion field.
        text = task.partial_token + task.prompt.continuation.text
    return completion._replace(text=text)
