# For `featstats dump`: features for k-means or RepCodec. `python examples/make_inputs.py` makes this small input.
data:
  sources:
    - {type: fairseq, path: examples/data/train.tsv}
frontend:
  model: facebook/wav2vec2-base-960h  # downloads 360 MB; or use `preset: kaldi` in place of these two lines
  layer: 6
dump:
  shards: 2
output:
  dir: stats/dump
