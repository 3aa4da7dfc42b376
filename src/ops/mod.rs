//! The commands, as functions from options to plans and reports. Nothing here prints.
