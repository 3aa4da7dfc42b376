//! The options of `--int4`.

use std::path::{Path, PathBuf};

use clap::builder::TypedValueParser;

use super::options::first_given;
use crate::cli::values::one_of;
use crate::error::{Result, bail, ensure};
use crate::forward::Calibration;
use crate::quant::{Int4, Method};
use crate::steps::quantize::scratch_folder;

/// Stands until the model's shapes choose the group, which under slime's spellings they do not.
const SLIME_GROUP: usize = 32;
const USUAL_SAMPLES: u32 = 128;
const USUAL_SEQ_LEN: u32 = 512;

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
    pub calibration: Option<PathBuf>,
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

#[derive(Clone, Copy)]
enum Group {
    Columns(usize),
    WholeRow,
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
            ("--group-size", self.has_group()),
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

    pub fn has_group(&self) -> bool {
        self.group_size.is_some()
    }

    pub fn scheme(&self, qat: bool) -> Result<Int4> {
        let method = self.method.unwrap_or(if self.asymmetric { Method::Minmax } else { Method::Rtn });
        ensure!(
            !qat || method == Method::Rtn,
            "--qat needs the grid that training used, which is rtn's, not {method}'s"; "leave out --method"
        );
        ensure!(
            !qat || self.has_group(),
            "--qat needs --group-size: another grid than training's would ruin the model";
            "give the run's OPEN_TRAINING_INT4_GROUP_SIZE"
        );
        ensure!(
            !self.asymmetric || method != Method::Rtn,
            "--asymmetric does not go with rtn, whose grid is symmetric"; "use --method minmax, mse or gptq"
        );
        if method == Method::Gptq {
            let Some(file) = &self.calibration else {
                bail!("--method gptq needs --calibration FILE"; "give text, JSON or CSV, or use --method mse, which needs no data");
            };
            ensure!(file.is_file(), "--calibration {} is not a file", file.display(); "give text, JSON or CSV");
        } else if let Some(option) = self.first_for_gptq() {
            bail!("{option} belongs to --method gptq"; "add that, or leave it out");
        }
        let group = match self.group_size {
            Some(Group::Columns(columns)) => Some(columns),
            Some(Group::WholeRow) => None,
            None => Some(SLIME_GROUP),
        };
        Ok(Int4 { group, method, asymmetric: self.asymmetric })
    }

    /// What to calibrate on, for an output at `destination`.
    pub fn text(&self, file: &Path, destination: &Path) -> Result<Calibration> {
        Ok(Calibration {
            file: file.to_owned(),
            samples: self.samples.unwrap_or(USUAL_SAMPLES) as usize,
            seq_len: self.seq_len.unwrap_or(USUAL_SEQ_LEN) as usize,
            scratch: scratch_folder(destination)?,
        })
    }
}
