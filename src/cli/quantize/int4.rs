//! The options of `--int4`.

use crate::cli::values::first_given;
use crate::error::{Result, ensure};
use crate::job::{Group, Int4Options, Method};

/// What slime's quantizer takes where none is given.
const SLIME_GROUP: Group = Group::Columns(32);

#[derive(clap::Args)]
#[command(next_help_heading = "INT4")]
pub struct Int4Args {
    /// Columns for each scale, or -1 for a whole row [default: the largest of 128, 64, 32 that fits]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = group)]
    group_size: Option<Group>,
    /// Give each group a zero point; the default method is then minmax
    #[arg(long)]
    pub asymmetric: bool,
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
        first_given([("--group-size", self.group_size.is_some()), ("--asymmetric", self.asymmetric)])
    }

    pub fn options(&self, method: Option<Method>, qat: bool, from_slime: bool) -> Result<Int4Options> {
        let method = method.unwrap_or(if self.asymmetric { Method::Minmax } else { Method::Rtn });
        ensure!(
            !qat || method == Method::Rtn,
            "--qat needs the grid that training used, which is rtn's, not {method}'s"; "leave out --method"
        );
        ensure!(
            !qat || self.group_size.is_some(),
            "--qat needs --group-size: another grid than training's would ruin the model";
            "give the run's OPEN_TRAINING_INT4_GROUP_SIZE"
        );
        let group = self.group_size.unwrap_or(if from_slime { SLIME_GROUP } else { Group::Auto });
        Ok(Int4Options { method, group, asymmetric: self.asymmetric })
    }
}
