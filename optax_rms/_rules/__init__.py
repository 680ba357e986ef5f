"""The formulas of `docs/rules.md`. Each takes a gradient g, a leaf's values s and settings h."""
