# Token counts and a pruned vocabulary. `python examples/make_inputs.py` makes this small input.
data:
  sources:
    - {type: lhotse_features, path: examples/data/cuts.jsonl.gz}
stats:
  tokens: {column: 0, vocabulary: examples/data/vocab.txt, min_count: 20}
output:
  dir: stats/tokens
