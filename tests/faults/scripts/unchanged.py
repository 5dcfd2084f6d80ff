"""A batch script that knows nothing of tracing."""

import sys

from tests.journeys.scripts.common import ENGINE

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    llm = LLM(**ENGINE)
    llm.generate(["Hello"] * int(sys.argv[1]), SamplingParams(max_tokens=2), use_tqdm=False)
