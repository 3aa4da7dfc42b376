//! Which device computes, and in what precision.

use serde::{Deserialize, Serialize};

use super::{Cpu, Device, cuda};
use crate::context::{Event, report};
use crate::error::{Result, bail};
use crate::option::{DEVICE, PRECISION};

/// The type of activations and of the operands of matrix products. Sums are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// `float32`.
    #[default]
    F32,
    /// `bfloat16`, which is faster, less exact, and needs a GPU.
    Bf16,
}

/// Which device the user asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceChoice {
    /// A GPU if there is one, and else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

/// Opens a device. An event tells if it is not the one that might have been expected.
pub fn open(choice: DeviceChoice, precision: Precision) -> Result<Box<dyn Device>> {
    let only_f32 = if precision == Precision::F32 { "" } else { ", in f32" };
    match choice {
        DeviceChoice::Cpu if precision != Precision::F32 => {
            bail!("the CPU computes in f32 only"; "drop {PRECISION}, or use {DEVICE} cuda")
        }
        DeviceChoice::Cpu => Ok(Box::new(Cpu)),
        DeviceChoice::Cuda => match cuda::open(precision) {
            Ok(device) => Ok(device),
            Err(why) => {
                Err(why.context(format!("{DEVICE} cuda needs a GPU")).hint(format!("use {DEVICE} cpu")))
            }
        },
        DeviceChoice::Auto => Ok(match cuda::open(precision) {
            Ok(device) => device,
            Err(why) => {
                report(Event::Note(&format!("running on the CPU{only_f32}: {why}")));
                Box::new(Cpu)
            }
        }),
    }
}
