"""What the tests share: inputs, comparisons and derived error bounds."""
