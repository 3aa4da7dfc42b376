//! The options and the closing account of every command that writes.
