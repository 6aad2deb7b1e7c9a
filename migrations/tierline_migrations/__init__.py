"""The database's schema.

`versions/` has Alembic's revisions, which change tables and data, with their SQL in `sql/`.
`schema/` has the one copy of each function, view and trigger, applied after the revisions.
`corrections/` has what a revision must do to data once those are in place.
"""
