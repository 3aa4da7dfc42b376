//! Runs of small plans, against the bytes that the plan spells out.
