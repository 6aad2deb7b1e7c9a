"""Real model workers that share weights, unload, load again and embed together."""

import base64
import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from tests.support.cluster import eventually, local_tier
from tests.support.pools import EMBEDDING_MODEL, Pools, learned_tier, question
from tierline.db.broker import GENERATE, tier_queue
from tierline.tasks.drafts import read_drafts
from tierline_workers.celery.mailbox import Mailbox
from tierline_workers.convert.files import resolve_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
MIB = 2**20


@pytest.fixture(scope="module")
def pools(shared_servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    (folder / "encoder.gguf").symlink_to(resolve_model(EMBEDDING_MODEL, base_dir=folder))
    tiers = {
        "chat": local_tier(context_tokens=2048, unload_after="500ms", keep_warm=1),
        "learned": learned_tier(model="encoder.gguf", unload_after="500ms"),
    }
    with Pools(shared_servers, folder, **tiers) as pools:
        pools.add(one="chat", two="chat", embedder="learned")
        yield pools


def reserve_and_spare(pools):
    eventually(lambda: [bool(pools.weights(name)) for name in ("one", "two")].count(True) == 1)
    reserve, spare = sorted(("one", "two"), key=lambda name: not pools.weights(name))
    eventually(lambda: "unloaded the model" in pools.log(spare))
    return reserve, spare


def test_a_spare_worker_frees_its_memory_and_requests_go_to_the_reserve(pools):
    reserve, spare = reserve_and_spare(pools)
    [weights] = pools.weights(reserve)
    assert weights.rss > 0.9 * Path(weights.path).stat().st_size
    freed = pools.process(reserve).memory_info().rss - pools.process(spare).memory_info().rss
    # The weights, and 45 MiB of attention cache.
    assert freed > weights.rss + 40 * MIB
    for _ in range(3):
        assert pools.ask("chat", question("Hello")).text
    assert "loaded the model again" not in pools.log(spare)
    hosts = [worker_id.rpartition("@")[2] for worker_id in pools.broker.pool("chat")]
    assert hosts == [socket.gethostname()] * 2


def test_a_reply_is_drafted_while_it_is_written(pools):
    with ThreadPoolExecutor() as threads:
        long = question("Write a long story about a dragon.", max_output_tokens=40)
        asked = threads.submit(pools.ask, "chat", long, "drafted")
        part = eventually(lambda: read_drafts(pools.broker.redis, [{"drafted": 0}])[0]["drafted"])
        assert asked.result().text.startswith(part)
    eventually(lambda: not pools.redis.exists("tierline:draft:drafted"), timeout_s=10)


def test_a_lasting_queue_loads_the_spare_worker_and_they_share_weights(pools):
    reserve, spare = reserve_and_spare(pools)
    with ThreadPoolExecutor() as threads:
        pools.process(reserve).send_signal(signal.SIGSTOP)
        try:
            # The frozen worker may have asked for one message already.
            asked = [threads.submit(pools.ask, "chat", question("Hello")) for _ in range(2)]
            eventually(lambda: any(each.done() for each in asked))
            [weights] = pools.weights(spare)
        finally:
            pools.process(reserve).send_signal(signal.SIGCONT)
    assert all(each.result().text for each in asked)
    assert weights.pss < 0.55 * weights.rss


def test_a_killed_reserve_is_replaced(pools):
    reserve, spare = reserve_and_spare(pools)
    pools.kill(reserve)
    eventually(lambda: pools.weights(spare))
    assert pools.ask("chat", question("Hello")).text


def test_waiting_texts_are_embedded_together_and_charged_no_more_than_the_time_worked(pools):
    texts = ["my card is lost", "hi", "where is the money that I sent last week", "word " * 600]
    alone = [pools.ask("learned", question(text)) for text in texts]
    eventually(lambda: not pools.weights("embedder"))
    requests = [question(text).model_dump_json() for text in texts] + ["not a request"]
    mailboxes = [Mailbox(pools.broker.redis, f"together-{n}") for n in range(len(requests))]
    pools.process("embedder").send_signal(signal.SIGSTOP)
    for number, request in enumerate(requests):
        mailboxes[number].issue_ticket(request, 60)
        traceparent = f"00-{'1' * 32}-{'2' * 16}-01"
        message = {"attempt_id": f"together-{number}"}
        pools.broker.send(GENERATE, tier_queue("learned"), **message, traceparent=traceparent)
    pools.redis.lpush(tier_queue("learned"), json.dumps({"body": "not a task"}))
    pools.process("embedder").send_signal(signal.SIGCONT)
    *replies, refused = [eventually(lambda m=m: m.wait_for_reply(1)) for m in mailboxes]
    assert refused.error_code == "worker_error"
    answers = [reply.answer for reply in replies]

    def vector(answer):
        return np.frombuffer(base64.b64decode(answer.embeddings[0]), "<f2").astype(float)

    for together, single in zip(answers, alone, strict=True):
        assert vector(together) @ vector(single) > 0.999
        assert together.usage == single.usage
    ms_per_token = [a.timing.inference_ms / a.usage.input_tokens for a in answers]
    # The first may have been on its way to the worker already, and so lose its place.
    assert ms_per_token[1] == pytest.approx(ms_per_token[2])
    began = min(datetime.fromisoformat(a.spans[0]["started_at"]) for a in answers)
    ended = max(datetime.fromisoformat(a.spans[0]["ended_at"]) for a in answers)
    assert sum(a.timing.inference_ms for a in answers) <= (ended - began).total_seconds() * 1000


def test_a_load_on_demand_counts_as_queue_time(pools):
    eventually(lambda: not pools.weights("embedder"))
    loads = pools.log("embedder").count("loaded the model again")
    timing = pools.ask("learned", question("my card is lost")).timing
    assert pools.log("embedder").count("loaded the model again") == loads + 1
    load_s = float(pools.log("embedder").rpartition("again in ")[2].split()[0])
    assert timing.queue_ms >= load_s * 1000 - 5


def test_a_worker_is_in_its_pool_whenever_it_takes_a_ticket(pools):
    # Three, since the heartbeat of each second might chance to fall within one.
    for _ in range(3):
        pools.ask("learned", question("hello"))
        pools.broker.leave_pool("learned", *pools.broker.pool("learned"))
        assert pools.ask("learned", question("hello")).embeddings
        assert pools.broker.pool("learned")


def test_an_unloaded_worker_outlasts_lost_connections(pools):
    eventually(lambda: not pools.weights("embedder"))
    database = pools.broker_url.rpartition("/")[2]
    for client in pools.redis.client_list():
        if client["db"] == database and client["cmd"] != "client|list":
            pools.redis.client_kill_filter(_id=client["id"])
    assert pools.ask("learned", question("hello")).embeddings
    eventually(lambda: not pools.weights("embedder"))
    assert pools.ask("learned", question("hello")).embeddings


def test_a_worker_that_cannot_load_again_leaves_and_says_why(pools):
    eventually(lambda: not pools.weights("embedder"))
    (pools.folder / "encoder.gguf").unlink()
    pools.broker.send(GENERATE, tier_queue("learned"), attempt_id="none")
    assert pools.processes["embedder"].wait(60) == 1
    assert "cannot load" in pools.log("embedder").splitlines()[-1]
    assert not pools.broker.pool("learned")
