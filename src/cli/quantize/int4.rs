//! The options of `--int4`.

use std::path::PathBuf;

use clap::builder::TypedValueParser;

use crate::cli::values::{first_given, one_of};
use crate::error::{Result, bail, ensure};
use crate::job::{Group, Int4Options, Method};

/// What slime's quantizer takes where none is given.
const SLIME_GROUP: Group = Group::Columns(32);

#[derive(clap::Args)]
#[command(next_help_heading = "INT4")]
pub struct Int4Args {
    /// How each group's grid is chosen: as slime does (rtn), as compressed-tensors does (minmax), by a
    /// search without data (mse), or by running the model on --calibration (gptq) [default: rtn]
    #[arg(long, value_parser = method())]
    method: Option<Method>,
    /// Columns for each scale, or -1 for a whole row [default: the largest of 128, 64, 32 that fits]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = group)]
    group_size: Option<Group>,
    /// Give each group a zero point; the default method is then minmax
    #[arg(long)]
    pub asymmetric: bool,
    /// Text, JSON, JSON Lines or CSV for gptq
    #[arg(long, value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// The most sequences to calibrate on [default: 128]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    samples: Option<u32>,
    /// Tokens in each of them [default: 512]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    seq_len: Option<u32>,
}

fn method() -> impl TypedValueParser<Value = Method> {
    one_of([("rtn", Method::Rtn), ("minmax", Method::Minmax), ("mse", Method::Mse), ("gptq", Method::Gptq)])
}

fn group(text: &str) -> Result<Group, &'static str> {
    match text.parse() {
        Ok(columns @ 1..) => Ok(Group::Columns(columns)),
        _ if text == "-1" => Ok(Group::WholeRow),
        _ => Err("expected a positive number, such as 128, or -1"),
    }
}

impl Int4Args {
    pub fn first_given(&self) -> Option<&'static str> {
        self.first_for_gptq().or(first_given([
            ("--method", self.method.is_some()),
            ("--group-size", self.group_size.is_some()),
            ("--asymmetric", self.asymmetric),
        ]))
    }

    fn first_for_gptq(&self) -> Option<&'static str> {
        first_given([
            ("--calibration", self.calibration.is_some()),
            ("--samples", self.samples.is_some()),
            ("--seq-len", self.seq_len.is_some()),
        ])
    }

    pub fn options(&self, qat: bool, from_slime: bool) -> Result<Int4Options> {
        let method = self.method.unwrap_or(if self.asymmetric { Method::Minmax } else { Method::Rtn });
        ensure!(
            !qat || method == Method::Rtn,
            "--qat needs the grid that training used, which is rtn's, not {method}'s"; "leave out --method"
        );
        ensure!(
            !qat || self.group_size.is_some(),
            "--qat needs --group-size: another grid than training's would ruin the model";
            "give the run's OPEN_TRAINING_INT4_GROUP_SIZE"
        );
        if let Some(option) = self.first_for_gptq().filter(|_| method != Method::Gptq) {
            bail!("{option} belongs to --method gptq"; "add that, or leave it out");
        }
        let usual = Int4Options::default();
        Ok(Int4Options {
            method,
            group: self.group_size.unwrap_or(if from_slime { SLIME_GROUP } else { usual.group }),
            asymmetric: self.asymmetric,
            calibration: self.calibration.clone(),
            samples: self.samples.unwrap_or(usual.samples),
            seq_len: self.seq_len.unwrap_or(usual.seq_len),
        })
    }
}
