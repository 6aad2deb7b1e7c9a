"""A quantisation that llama.cpp would copy into each worker's own memory."""

import ctypes
import sys

import llama_cpp
import psutil
import pytest

from tests.support.cluster import SMALL_MODEL, local_tier
from tierline.engines.registry import ConfigFile
from tierline_workers.convert.files import resolve_model
from tierline_workers.llama import native
from tierline_workers.model_worker.served_model import ServedModel, has_several_workers


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
def test_the_weights_of_a_model_with_several_workers_stay_in_the_file(tmp_path):
    source, path = resolve_model(SMALL_MODEL, base_dir=tmp_path), tmp_path / "q4.gguf"
    native.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.allow_requantize = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, True
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params))

    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def taken_bytes(instances):
        tier = local_tier(model=path.name, context_tokens=64, instances=instances)
        config = ConfigFile.model_validate({"tiers": {"local": tier}})
        is_shared = has_several_workers(config, path.name)
        model = ServedModel(path, config.tiers["local"], 1, is_shared=is_shared)
        model.load()
        loaded_bytes = private_bytes()
        model.unload()
        return loaded_bytes - private_bytes()

    half_bytes = path.stat().st_size / 2
    if taken_bytes(instances=1) < half_bytes:
        pytest.skip("llama.cpp does not repack Q4_0 on this processor")
    assert taken_bytes(instances=2) < half_bytes
