COMMENT ON COLUMN finance.margin.margin_usd IS
    'value_usd less cost_usd; NULL if no task has a value, so over several rows take sum(value_usd) - sum(cost_usd).';
