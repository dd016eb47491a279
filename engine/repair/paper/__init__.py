"""The paper's repair and its two baselines."""
