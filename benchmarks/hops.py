"""Checks the latency split against delays that are known, added for real on loopback.

    python -m benchmarks.hops

A relay holds every byte for 150 ms in each direction, so a round trip through it takes 300 ms.
Behind it, a scripted model works for a set time and says so. A near call takes a llama.cpp tier's
path through Redis, to a scripted worker that sleeps in place of a model.
"""

import argparse
import asyncio
import json
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.cluster import Cluster, free_port, throwaway_servers
from tests.support.model_server import Answer, ModelServer, last_text
from tierline.db.broker import Broker, tier_queue
from tierline.wire.model import ModelAnswer, Timing, Usage
from tierline_workers.celery.mailbox import Mailbox, Reply

ONE_WAY_S = 0.15
WORKFLOW = """
from tierline import Run, workflow


@workflow
def rounds(run: Run, plan: list[tuple[str, float]]) -> None:
    for step, work_s in plan:
        run.ask(step, str(work_s), max_output_tokens=20)
"""
# Each plan, and its inference, network and total seconds and hops.
CASES = {
    "eight rounds of 2 s": ([("far", 2)] * 8, (16, 2.4, 18.4, 8)),
    "five rounds of 1 s, four of them far": ([("near", 1), *[("far", 1)] * 4], (5, 1.2, 6.2, 4)),
}


@contextmanager
def distant(port):
    """The port of a relay to this one."""
    loop, own_port = asyncio.new_event_loop(), free_port()

    async def carry(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                loop.call_later(ONE_WAY_S, writer.write, data)
        loop.call_later(ONE_WAY_S + 0.01, writer.close)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    listener = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", own_port))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield own_port
    finally:
        loop.call_soon_threadsafe(listener.close)


def serve_near_tier(broker_url, stop):
    """Takes the tier's messages from Redis as a model worker does."""
    broker = Broker(broker_url)
    with broker.app.connection_for_read() as connection:
        queue = connection.SimpleQueue(tier_queue("near"))
        while not stop.is_set():
            broker.join_pool("near", "scripted", 5)
            with suppress(queue.Empty):
                message = queue.get(timeout=0.5)
                message.ack()
                asked = message.payload[1]
                mailbox = Mailbox(broker.redis, asked["attempt_id"])
                ticket = mailbox.take_ticket("scripted")
                started_s = time.perf_counter()
                time.sleep(float(last_text(json.loads(ticket.request))))
                timing = Timing(inference_ms=(time.perf_counter() - started_s) * 1000)
                usage = Usage(input_tokens=10, output_tokens=2)
                mailbox.send_reply(
                    Reply(answer=ModelAnswer(text="Done.", usage=usage, timing=timing))
                )


class WithScriptedWorker(Cluster):
    def start(self, name, *arguments):
        if name != "near":
            return super().start(name, *arguments)
        self.stop = threading.Event()
        self.worker = threading.Thread(target=serve_near_tier, args=(self.broker_url, self.stop))
        return self.worker.start()

    def __exit__(self, *exception):
        self.stop.set()
        self.worker.join()
        super().__exit__(*exception)


def main():
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        throwaway_servers(Path(scratch, "state")) as servers,
        ModelServer(lambda request: Answer("Done.", work_s=float(last_text(request)))) as server,
        distant(server.port) as port,
    ):
        tiers = {
            "far": server.tier(base_url=f"http://127.0.0.1:{port}/v1"),
            "near": {"engine": "llama.cpp", "model": "none.gguf", "price": {"usd_per_hour": 0}},
        }
        config = {"workflows": ["rounds"], "tiers": tiers, "runner": {"region": "eu"}}
        rules = [{"when": {"step": "near"}, "route": ["near"]}, {"route": ["far"]}]
        files = {"rounds.py": WORKFLOW}
        with WithScriptedWorker(servers, Path(scratch), config, rules, files) as cluster:
            cluster.run("rounds", [("near", 0), ("far", 0)], feature="warming up")
            for name, (plan, expected) in CASES.items():
                task = cluster.run("rounds", plan, feature=name)
                report = cluster.cli("report", "--latency", "--json", "--feature", name).stdout
                total = json.loads(report)["total"]
                print(f"{name}:")
                for part, wanted in zip(("inference", "network", "total"), expected, strict=False):
                    got_s = total[f"{part}_ms"] / 1000
                    print(f"  {part}: {got_s:.3f} s, {got_s / wanted:.3f} times {wanted} s")
                print(f"  hops: {total['hops']:g}, of {expected[-1]}")
            print(f"\n{cluster.cli('show', task['id']).stdout}")
            print(cluster.cli("report", "--latency").stdout)


if __name__ == "__main__":
    main()
