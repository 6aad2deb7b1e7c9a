"""One process of a stack that Tierline is measured beside. It runs in the peers' environment.

    python peer_worker.py sdk-lines|dbos|dbos-lines BASE_URL DATABASE_URL

Each line of input is JSON, [tasks, threads, steps, prompt], and is answered with the outputs.
Workflows are called straight from the threads, which spares DBOS its queue and any dispatch.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai

stack, base_url, database_url = sys.argv[1:]
client = openai.OpenAI(base_url=base_url, api_key="sk-benchmark", max_retries=0)


def request(prompt):
    return {
        "model": "instant",
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 50,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def ask_by_stream(prompt):
    chunks = client.chat.completions.create(**request(prompt))
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def ask_by_lines(prompt):
    """The quickest that the SDK's documented interface allows: it keeps its connection."""
    with client.chat.completions.with_streaming_response.create(**request(prompt)) as response:
        chunks = [json.loads(line[5:]) for line in response.iter_lines() if "{" in line]
    return "".join(choice["delta"].get("content", "") for c in chunks for choice in c["choices"])


def task(steps, prompt):
    times_ms = []
    for number in range(steps):
        started_s = time.perf_counter()
        answer = ask(f"{prompt} {number}")
        times_ms.append((time.perf_counter() - started_s) * 1000)
    return {"answer": answer, "times_ms": times_ms}


ask = ask_by_lines if stack.endswith("-lines") else ask_by_stream
if is_durable := stack.startswith("dbos"):
    from dbos import DBOS

    DBOS(config={"name": "peer", "system_database_url": database_url, "log_level": "ERROR"})
    ask, task = DBOS.step()(ask), DBOS.workflow()(task)
    DBOS.launch()

for line in sys.stdin:
    tasks, threads, steps, prompt = json.loads(line)
    with ThreadPoolExecutor(threads) as pool:
        print(json.dumps(list(pool.map(task, [steps] * tasks, [prompt] * tasks))), flush=True)
if is_durable:
    DBOS.destroy()
