//! Checkpoint formats: files to tensors, and tensors to plans. They know no model.
