//! The CPU device.

pub struct Cpu;
