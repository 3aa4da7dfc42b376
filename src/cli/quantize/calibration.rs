//! The options of what is learned from running the model.

use std::path::PathBuf;

use crate::cli::values::first_given;
use crate::error::{Result, bail};
use crate::job::Calibration;

#[derive(clap::Args)]
#[command(next_help_heading = "Calibration")]
pub struct CalibrationArgs {
    /// Text, JSON, JSON Lines or CSV to run the model on: for gptq, --kv-cache, and static scales of the
    /// inputs of --fp8 and --nvfp4
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// The most sequences to calibrate on [default: 128]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Tokens in each of them [default: 512]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    seq_len: Option<u32>,
    /// Store scales for a KV cache of this type
    #[arg(long, value_name = "TYPE", value_parser = ["fp8"])]
    pub kv_cache: Option<String>,
    /// Store no scales of inputs: FP8's are then dynamic, and NVFP4's inputs stay in 16 bits
    #[arg(long)]
    pub no_input_scales: bool,
}

impl CalibrationArgs {
    pub fn first_given(&self) -> Option<&'static str> {
        self.first_for_text().or(first_given([
            ("--kv-cache", self.kv_cache.is_some()),
            ("--no-input-scales", self.no_input_scales),
        ]))
    }

    fn first_for_text(&self) -> Option<&'static str> {
        first_given([
            ("--calibration", self.calibration.is_some()),
            ("--samples", self.samples.is_some()),
            ("--seq-len", self.seq_len.is_some()),
        ])
    }

    pub fn options(&self) -> Result<Option<Calibration>> {
        let Some(file) = &self.calibration else {
            let Some(option) = self.first_for_text() else { return Ok(None) };
            bail!("{option} belongs to --calibration"; "add that, or leave it out");
        };
        let usual = Calibration::new(file);
        let (samples, seq_len) =
            (self.samples.unwrap_or(usual.samples), self.seq_len.unwrap_or(usual.seq_len));
        Ok(Some(Calibration { samples, seq_len, ..usual }))
    }
}
