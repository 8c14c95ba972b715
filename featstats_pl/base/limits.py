"""Bounds on input, well above real use, so that a wrong or hostile file is refused quickly. See docs/install.md."""

LINE_CHARACTERS = 16 << 20
MEMBER_BYTES = 4 << 30
SIDECAR_BYTES = 16 << 20
DECODED_HOURS = 100
SAMPLE_RATES = range(1_000, 768_001)
BRACE_EXPANSION = 2_000_000
YAML_DEPTH = 64
YAML_ALIAS_NODES = 100_000
FEATURE_WIDTH = 65_536
