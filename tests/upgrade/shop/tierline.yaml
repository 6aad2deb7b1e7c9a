workflows:
- shop
tiers:
  learned:
    engine: learned
    model: sentence-transformers/all-MiniLM-L6-v2
    region: onprem
    price:
      usd_per_hour: 0.04
  cheap:
    engine: openai
    model: cheap
    base_url: http://127.0.0.1:1/v1
    region: us
    price:
      input_usd_per_mtok: '0.1'
      output_usd_per_mtok: '0.4'
    params:
      temperature: 0
  strong:
    engine: openai
    model: strong
    base_url: http://127.0.0.1:1/v1
    region: us
    price:
      input_usd_per_mtok: 2
      cached_input_usd_per_mtok: 0.5
      output_usd_per_mtok: 8
budgets:
- per: month
  usd: 50
