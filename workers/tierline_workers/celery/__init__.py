"""What runners and model workers share: a Celery worker, and their exchanges in Redis."""
