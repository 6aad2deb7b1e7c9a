"""A database's schema as text, in words that do not depend on Postgres's version."""

from collections import defaultdict
from pathlib import Path

import psycopg

DECLARED = Path(__file__).parents[2] / "migrations" / "schema.txt"
VERSION = DECLARED.parent / "tierline_migrations" / "schema" / "version.txt"
_HEADER = "# The schema at the newest revision. `scripts/record-schema` writes this file.\n"
_OURS = "('tierline'::regnamespace, 'finance'::regnamespace)"

_RELATIONS = f"""
    SELECT c.oid, concat_ws(' ',
        CASE relpersistence WHEN 'u' THEN 'unlogged' END,
        CASE relkind WHEN 'r' THEN 'table' WHEN 'v' THEN 'view' WHEN 'S' THEN 'sequence'
                     WHEN 'c' THEN 'type' ELSE 'relation of kind ' || relkind::text END,
        relnamespace::regnamespace || '.' || relname,
        'with ' || array_to_string(reloptions, ', '))
    FROM pg_class c WHERE relnamespace IN {_OURS} AND relkind NOT IN ('i', 'I')
      AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass
                      AND objid = c.oid AND deptype = 'i' AND relkind = 'S')
    ORDER BY relnamespace::regnamespace::text COLLATE "C", relname
"""
_COLUMNS = """
    SELECT attrelid, concat_ws(' ', attname,
        format_type(atttypid, atttypmod),
        CASE WHEN attcollation <> typcollation THEN 'collate ' || attcollation::regcollation END,
        CASE WHEN attnotnull THEN 'not null' END,
        CASE attidentity WHEN 'a' THEN 'identity' WHEN 'd' THEN 'identity by default' END,
        CASE attgenerated WHEN '' THEN 'default ' ELSE 'generated as ' END
            || pg_get_expr(adbin, adrelid, true),
        CASE WHEN attstorage <> typstorage THEN 'storage ' || attstorage::text END,
        CASE WHEN attstattarget >= 0 THEN 'statistics ' || attstattarget END)
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid JOIN pg_class c ON c.oid = attrelid
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    WHERE attnum > 0 AND NOT attisdropped AND relkind <> 'S' ORDER BY attnum
"""
# From 18 on, NOT NULL is listed as a constraint too.
_CONSTRAINTS = """
    SELECT conrelid, 'constraint ' || conname || ' ' || pg_get_constraintdef(oid, true)
    FROM pg_constraint WHERE contype <> 'n' ORDER BY conname
"""
_INDEXES = r"""
    SELECT indrelid, regexp_replace(pg_get_indexdef(indexrelid, 0, true),
        '^CREATE (UNIQUE )?INDEX (\S+) ON \S+ (?:USING btree )?',
        CASE WHEN indisunique THEN 'unique ' ELSE '' END || 'index \2 ')
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid AND contype <> 'f')
    ORDER BY relname
"""
_TRIGGERS = """
    SELECT tgrelid, replace(pg_get_triggerdef(oid, true), 'CREATE TRIGGER', 'trigger')
                    || CASE tgenabled WHEN 'D' THEN ' disabled' ELSE '' END
    FROM pg_trigger WHERE NOT tgisinternal ORDER BY tgname
"""
_FUNCTIONS = f"""
    SELECT concat_ws(' ', CASE prokind WHEN 'p' THEN 'procedure' ELSE 'function' END,
        pronamespace::regnamespace || '.' || proname
            || '(' || pg_get_function_arguments(oid) || ')',
        'returns ' || pg_get_function_result(oid),
        CASE provolatile WHEN 'i' THEN 'immutable' WHEN 's' THEN 'stable' END,
        CASE WHEN prosecdef THEN 'security definer' END,
        'set ' || array_to_string(proconfig, ', '))
    FROM pg_proc WHERE pronamespace IN {_OURS}
"""
_BODIES = f"""
    SELECT oid::regprocedure::text, prosrc FROM pg_proc WHERE pronamespace IN {_OURS}
    UNION ALL
    SELECT oid::regclass::text, pg_get_viewdef(oid) FROM pg_class
    WHERE relnamespace IN {_OURS} AND relkind = 'v'
"""


def declaration_of(url):
    with psycopg.connect(url) as connection:
        connection.execute("SET search_path = tierline")
        parts = defaultdict(list)
        for query in (_COLUMNS, _CONSTRAINTS, _INDEXES, _TRIGGERS):
            for relation, part in connection.execute(query):
                parts[relation].append(f"    {' '.join(part.split())}\n")
        relations = [
            f"{title}\n{''.join(parts[relation])}"
            for relation, title in connection.execute(_RELATIONS)
        ]
        functions = sorted(f"{line}\n" for [line] in connection.execute(_FUNCTIONS))
    text = "\n".join([_HEADER, *relations, "".join(functions)])
    return text.replace("timestamp with time zone", "timestamptz")


def bodies_of(url):
    """Of functions and views."""
    with psycopg.connect(url) as connection:
        return dict(connection.execute(_BODIES).fetchall())
