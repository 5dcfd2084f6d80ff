"""Stands in for the model: decides which tokens each request of a batch gets."""

from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer
from vllm.v1 import outputs

from vllm_tracing import simulator
from vllm_tracing.simulator import orders

# Under a grammar these come first, so that an answer ends as soon as it may.
CLOSING_TEXTS = ('"', "}", "]", ",")


class Sequence:
    __slots__ = ("generated", "known", "logprobs", "orders", "params", "script", "verified")

    def __init__(self, new: Any, script: list[int]) -> None:
        # A resumed request that is listed as new brings its earlier output along.
        self.known = len(getattr(new, "prefill_token_ids", None) or new.prompt_token_ids)
        self.generated = self.known - len(new.prompt_token_ids)
        self.params = new.sampling_params or new.pooling_params
        self.orders = orders.of(new.sampling_params)
        self.logprobs: Any = getattr(new.sampling_params, "logprobs", None)
        self.script = script  # The tokens of its answer, which repeat.
        self.verified = 0  # How many of its drafts have been checked.


class BatchResult:
    """One batch's result. The lists run parallel to `ids`."""

    def __init__(self, ids: list[str], computed: list[int]) -> None:
        self.ids, self.computed = ids, computed
        self.tokens: list[list[int]] = []
        self.vectors: list[Any] = []
        self.drafts: dict[str, tuple[int, int]] = {}  # (drafted, accepted)
        # What the requests in it have ordered for this step.
        self.crashes = False
        self.frozen_seconds = 0.0
        self.gc_seconds = 0.0
        self.slowdown: orders.Orders | None = None


class ScriptedModel:
    def __init__(self, config: Any) -> None:
        self._config = config.model_config
        self.pooling = self._config.runner_type == "pooling"
        self.draft_length = getattr(config.speculative_config, "num_speculative_tokens", 0)
        self._sequences: dict[str, Sequence] = {}
        self._want_logprobs: set[str] = set()
        self._script: list[int] = []
        if not self.pooling:
            tokenizer = self._tokenizer = AutoTokenizer.from_pretrained(self._config.tokenizer)
            self._script = tokenizer.encode(simulator.SCRIPT, add_special_tokens=False)
            self._closing: list[int] = [tokenizer.eos_token_id] + [
                tokenizer.encode(text, add_special_tokens=False)[-1] for text in CLOSING_TEXTS
            ]

    def answer(self, batch: Any) -> BatchResult:
        answer = self._admit(batch)
        sequences, scheduled = self._sequences, batch.num_scheduled_tokens
        if self.pooling:
            for request_id, computed in zip(answer.ids, answer.computed, strict=True):
                sequence = sequences[request_id]
                size = sequence.params.dimensions or self._config.get_hidden_size()
                whole = computed + scheduled[request_id] >= sequence.known
                answer.vectors.append(torch.ones(size) if whole else None)
            return answer
        script, loop, drafts = self._script, len(self._script), batch.scheduled_spec_decode_tokens
        append = answer.tokens.append
        for request_id, computed in zip(answer.ids, answer.computed, strict=True):
            sequence = sequences[request_id]
            if computed + scheduled[request_id] < sequence.known:
                append([])
            elif drafts or sequence.orders is not orders.NONE:
                append(self._sample(request_id, drafts.get(request_id), answer))
            else:
                append([script[sequence.generated % loop]])
                sequence.generated += 1
                sequence.known += 1
        return answer

    def _admit(self, batch: Any) -> BatchResult:
        for request_id in batch.finished_req_ids:
            self._sequences.pop(request_id, None)
            self._want_logprobs.discard(request_id)
        cached = batch.scheduled_cached_reqs
        answer = BatchResult(list(cached.req_ids), list(cached.num_computed_tokens))
        for request_id in getattr(cached, "resumed_req_ids", ()):
            # The scheduler may have thrown away a token that was in flight at the preemption.
            sequence = self._sequences[request_id]
            kept = cached.num_output_tokens[answer.ids.index(request_id)]
            sequence.known -= sequence.generated - kept
            sequence.generated = kept
        for new in batch.scheduled_new_reqs:
            sequence = self._sequences[new.req_id] = Sequence(new, self._script)
            if sequence.orders.text is not None:
                tokens = self._tokenizer.encode(sequence.orders.text, add_special_tokens=False)
                sequence.script = [*tokens, self._tokenizer.eos_token_id]
            if sequence.logprobs is not None:
                self._want_logprobs.add(new.req_id)
            answer.ids.append(new.req_id)
            answer.computed.append(new.num_computed_tokens)
        return answer

    def _sample(self, request_id: str, draft: Any, answer: BatchResult) -> list[int]:
        """The general case, for a request with a draft or with orders."""
        sequence = self._sequences[request_id]
        count = 1
        if draft:
            accepted = min(self._right_guesses(sequence), len(draft))
            answer.drafts[request_id] = (len(draft), accepted)
            sequence.verified += 1
            count += accepted
        positions = range(sequence.generated, sequence.generated + count)
        if sequence.orders.crash_after in positions:
            answer.crashes = True
        if sequence.orders.freeze_after in positions:
            answer.frozen_seconds += sequence.orders.freeze_seconds
        if sequence.orders.gc_after in positions:
            answer.gc_seconds += sequence.orders.gc_seconds
        if sequence.orders.slow_after in positions:
            answer.slowdown = sequence.orders
        sequence.generated += count
        sequence.known += count
        return [sequence.script[position % len(sequence.script)] for position in positions]

    def _right_guesses(self, sequence: Sequence) -> int:
        """How many tokens of its next draft are right: 0, 1, ... up to all of them, in turn."""
        if sequence.orders.right_drafts is not None:
            return int(sequence.orders.right_drafts)
        return 0 if _has_grammar(sequence) else sequence.verified % (self.draft_length + 1)

    def propose(self, answer: BatchResult) -> Any:
        """The next drafts: the script, up to a wrong guess at the place that is due."""
        drafts = {}
        for request_id, tokens in zip(answer.ids, answer.tokens, strict=True):
            sequence = self._sequences.get(request_id)
            if tokens and sequence and not _has_grammar(sequence):
                right, script = self._right_guesses(sequence), sequence.script
                drafts[request_id] = [
                    script[(sequence.generated + i + (i >= right)) % len(script)]
                    for i in range(self.draft_length)
                ]
        return outputs.DraftTokenIds(list(drafts), list(drafts.values()))

    def obey(self, grammar: Any, answer: BatchResult) -> None:
        """Replace each constrained request's token with one that its bitmask allows."""
        masks = getattr(grammar, "grammar_bitmask", None)
        if masks is None:
            return
        ids = grammar.structured_output_request_ids
        ids = sorted(ids, key=ids.__getitem__) if isinstance(ids, dict) else ids
        # Each request has a row for its token, and one for each draft or each possible draft.
        padded = len(masks) == len(ids) * (1 + self.draft_length)
        row = 0
        for request_id in ids:
            tokens = answer.tokens[answer.ids.index(request_id)]
            if tokens:
                allowed = np.unpackbits(masks[row].view(np.uint8), bitorder="little")
                ordered = tokens[:1] if self._sequences[request_id].orders.text is not None else []
                liked = (token for token in (*ordered, *self._closing, tokens[0]) if allowed[token])
                tokens[0] = next(liked, int(allowed.argmax()))
            row += 1 + (self.draft_length if padded else answer.drafts.get(request_id, (0,))[0])

    def logprobs(self, answer: BatchResult) -> Any:
        """The sampled token is the likeliest; the ids after it follow in order."""
        wanted = [self._sequences[i].logprobs for i in self._want_logprobs.intersection(answer.ids)]
        if not wanted:
            return None
        vocabulary = self._config.get_vocab_size()
        ranks = np.array([0, *range(vocabulary if -1 in wanted else max(wanted))])
        rows = [tokens or [0] for tokens in answer.tokens]
        sampled = np.array([token for tokens in rows for token in tokens])
        columns: list[Any] = [
            (sampled[:, None] + ranks) % vocabulary,
            np.tile(-0.7 * (1 + ranks), (len(sampled), 1)),
            np.ones(len(sampled), dtype=int),
        ]
        if outputs.LogprobsLists.__annotations__["logprobs"] is not np.ndarray:
            columns = [column.tolist() for column in columns]
        if "cu_num_generated_tokens" in outputs.LogprobsLists._fields:
            columns.append(np.cumsum([0, *map(len, rows)]).tolist())
        return outputs.LogprobsLists(*columns)


def _has_grammar(sequence: Sequence) -> bool:
    names = ("structured_outputs", "guided_decoding")
    return any(getattr(sequence.params, name, None) for name in names)
