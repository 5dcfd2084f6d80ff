"""Tiny models with random weights on two ranks: a mixture of experts, and one with adapters."""

import json

import numpy
import pytest
from safetensors.numpy import save_file

from tests.real_model.ranks import OnTwoRanks, assert_held_up, running, slow_disk, two_ranks
from vllm_tracing import simulator

WIDTH, LORA_RANK = 256, 8
DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = DENSE | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
EXPERTS |= {"num_local_experts": 4, "num_experts_per_tok": 2}


def tiny(directory, config, *args):
    (directory / "config.json").write_text(json.dumps(config))
    args += ("--load-format=dummy", f"--tokenizer={simulator.MODEL}")
    return two_ranks(directory, *args, model=str(directory))


class TestExperts(OnTwoRanks):
    @pytest.fixture(scope="class")
    def server(self, tmp_path_factory):
        with tiny(tmp_path_factory.mktemp("experts"), EXPERTS) as server:
            yield server


def make_adapter(directory):
    """Returns the file that a worker reads first."""
    directory.mkdir()
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    shapes = {"lora_A": (LORA_RANK, WIDTH), "lora_B": (WIDTH, LORA_RANK)}
    weights = {f"{layer}.{n}.weight": numpy.zeros(shape, "float32") for n, shape in shapes.items()}
    save_file(weights, directory / "adapter_model.safetensors")
    config = directory / simulator.ADAPTER_CONFIG
    config.write_text(json.dumps({"r": LORA_RANK, "lora_alpha": 8, "target_modules": ["o_proj"]}))
    return config


def load(server, config):
    body = {"lora_name": config.parent.name, "lora_path": str(config.parent)}
    return server.post("/v1/load_lora_adapter", body, wait=False)


def test_an_adapters_load_and_its_next_use_after_an_eviction(tmp_path):
    """The model is dense, as vLLM has no CPU kernel for experts with adapters."""
    first, second = make_adapter(tmp_path / "first"), make_adapter(tmp_path / "second")
    with tiny(tmp_path, DENSE, "--enable-lora", "--max-loras=1", "--max-cpu-loras=1") as server:
        with slow_disk(first):
            stream, reply = running(server), load(server, first)
        assert reply.status == 200, reply.text
        assert_held_up(stream, "slow_step_lora", None)

        assert load(server, second).status == 200
        with slow_disk(first):
            # vLLM's example connector fails on a prompt of one token.
            stream, reply = running(server), server.complete("Hi there", model="first", wait=False)
        assert reply.text and reply.status == 200
        assert_held_up(stream, "slow_step_lora", None)
