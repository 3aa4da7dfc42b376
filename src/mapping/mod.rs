//! The mapping language: a family's tensors in each layout, stated once for both directions.
