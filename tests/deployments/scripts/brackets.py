"""vLLM's own reasoning parser, with markers that the small model's vocabulary has."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser


class BracketParser(BaseThinkingReasoningParser):
    start_token, end_token = "[", "]"


ReasoningParserManager.register_module("brackets", module=BracketParser)
