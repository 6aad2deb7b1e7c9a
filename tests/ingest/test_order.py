"""However spans are ordered, split and repeated, the books end the same."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.ingest.spans import Trace, send
from tierline.ledger.bookkeeping import fold_changes

RELATIONS = ("cost_per_resolved_task", "spend", "chargeback", "rework", "savings", "margin")
MODELS = ("big", "small", "gpt-4o-mini", "our-own", "llama-3.3-70b-versatile")


def random_trace(chance, number):
    trace = Trace()
    labels = {
        "tierline.task.key": chance.choice([None, f"key-{chance.randrange(6)}"]),
        "tierline.tenant": chance.choice([None, None, "acme"]),
        "tierline.feature": chance.choice([None, "search", "chat"]),
    }
    began = at = number * 3000
    root = trace.span(ms=(at, at + 9000), attributes={k: v for k, v in labels.items() if v})
    agent = trace.agent(root, (at, at + 8000), tokens=chance.choice([None, (9000, 900)]))
    for _ in range(chance.randint(1, 4)):
        ms = (at, at + chance.randint(200, 2000))
        at = chance.choice([at + 50, ms[1]])
        model = chance.choice(MODELS)
        tokens = chance.choice([(1000, 100), (700, 30), None])
        match chance.randrange(6):
            case 0:
                outer = trace.chat(agent, ms, tokens, model, scope="framework")
                trace.chat(trace.span(outer, ms), (ms[0] + 5, ms[1] - 5), (700, 30, 100), model)
            case 1:
                trace.chat(agent, ms, tokens, model)
                trace.chat(agent, (ms[0] + 2, ms[1]), tokens, model, scope="other")
            case 2:
                trace.chat(trace.tool(agent, ms), (ms[0] + 20, ms[1] - 20), tokens, model)
            case 3:
                trace.chat(agent, ms, None, model, status={"code": 2})
            case 4:
                call = trace.chat(agent, ms, tokens, model)
                wrong = (began - 70_000, began - 69_850)
                trace.chat(call, wrong, (700, 30), model, kind=2, resource={"service.name": "gpu"})
            case 5:
                trace.chat(agent, ms, tokens, model, said={"gen_ai.usage.cost": 0.25})
    return trace


def figures(books):
    def rows(query):
        return sorted(
            (tuple((k, v) for k, v in row.items() if k != "task_id") for row in books.sql(query)),
            key=lambda row: [str(float(v) if hasattr(v, "as_tuple") else v) for _, v in row],
        )

    keyed = "JOIN (SELECT task_id, key, tenant FROM finance.tasks) t USING (task_id)"
    return {name: rows(f"SELECT * FROM finance.{name}") for name in (*RELATIONS, "tasks")} | {
        "task_latency": rows(f"SELECT * FROM finance.task_latency LEFT {keyed}"),
        "call_latency": rows(f"SELECT * FROM finance.call_latency LEFT {keyed}"),
        "charges": rows(
            "SELECT key, c.tenant, c.feature, span_id, coalesce(sum(c.cost_usd), 0) AS usd, "
            "coalesce(sum(input_tokens), 0) AS tokens "
            "FROM finance.charges c LEFT JOIN finance.tasks USING (task_id) GROUP BY 1, 2, 3, 4 "
            "HAVING sum(c.cost_usd) <> 0 OR sum(input_tokens) <> 0"
        ),
        "times": rows(
            "SELECT workflow, feature, sum(lines) AS tasks, sum(total_ms) AS ms, sum(tool_ms) "
            "FROM tierline.time_sums_now GROUP BY 1, 2 HAVING sum(lines) <> 0"
        ),
    }


def forget_everything(books):
    """Quicker than a new database."""
    tables = books.sql("SELECT tablename FROM pg_tables WHERE tablename ~ '_(sums|folded)$'")
    names = ["tasks", "steps", "attempts", "charges", "spans", "outside_traces", "changes"]
    names += [row["tablename"] for row in tables if row["tablename"] != "kinds_of_sums"]
    books.sql("SET session_replication_role = replica")
    books.sql("; ".join(f"DELETE FROM tierline.{name}" for name in names))
    books.sql("RESET session_replication_role")


def test_any_order_split_and_repetition_gives_the_same_books(new_books, seeds=range(3)):
    books = new_books
    for seed in seeds:
        chance = random.Random(seed)
        spans = [span for number in range(14) for span in random_trace(chance, number).spans]
        send(books, spans)
        expected = figures(books)
        assert books.value("SELECT min(controller_ms) FROM finance.task_latency") >= 0
        forget_everything(books)

        spans += chance.sample(spans, len(spans) // 4)
        chance.shuffle(spans)
        cuts = sorted(chance.sample(range(len(spans)), 20))
        parts = [spans[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

        def deliver(part, seed=seed):
            send(books, part)
            if len(part) % 3 == 0:
                fold_changes(books.database)
            if seed % 3 == 2:
                books.database.rows("SELECT tierline.drop_spans(id) FROM tierline.tasks")

        with ThreadPoolExecutor(4 if seed % 3 == 1 else 1) as pool:
            list(pool.map(deliver, parts))
        assert books.value("SELECT count(*) FROM tierline.charges WHERE is_withdrawal") > 0
        assert figures(books) == expected, seed
        fold_changes(books.database)
        posted = books.value("SELECT count(*) FROM tierline.charges")
        assert send(books, spans) == 0
        assert books.value("SELECT count(*) FROM tierline.charges") == posted
        assert figures(books) == expected, seed
        forget_everything(books)
