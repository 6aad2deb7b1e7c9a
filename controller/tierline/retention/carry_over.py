"""What a restore must not undo: erasures, and the revoking of keys."""

from tierline.db.database import Database


def carry_over(present: Database, restored: Database) -> tuple[int, int]:
    """Returns how many tasks were erased again, and how many keys revoked again."""
    if not present.value("SELECT to_regclass('tierline.tasks')"):
        return 0, 0
    [gone] = present.rows(
        """
        SELECT ARRAY(SELECT id FROM tierline.tasks WHERE erased_at IS NOT NULL) AS task_ids,
               ARRAY(SELECT digest FROM tierline.keys WHERE revoked_at IS NOT NULL) AS digests,
               ARRAY(SELECT refused_at FROM tierline.refused_messages WHERE message = '') AS times
        """
    )
    erased = restored.rows(
        "SELECT tierline.erase_task(id, true) FROM tierline.tasks "
        "WHERE id = ANY (CAST(:task_ids AS uuid[])) AND erased_at IS NULL",
        **gone,
    )
    revoked = restored.rows(
        "UPDATE tierline.keys SET revoked_at = now() "
        "WHERE digest = ANY (CAST(:digests AS bytea[])) AND revoked_at IS NULL RETURNING name",
        **gone,
    )
    # By its microsecond, since ids would also match those of another project's backup.
    restored.rows(
        "UPDATE tierline.refused_messages SET message = '', reason = '(gone)' "
        "WHERE refused_at = ANY (CAST(:times AS timestamptz[]))",
        **gone,
    )
    return len(erased), len(revoked)
