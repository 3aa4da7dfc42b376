//! Checkpoints of a file for each rank, joined and cut by a layout.
