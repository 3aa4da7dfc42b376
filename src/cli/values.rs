//! Parsers for the values of options.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::device::{Choice, Precision};
use crate::engine::{MOST_PARTS, Part};
use crate::mapping::Target;
use crate::tensor::DType;

/// The variables that hold a process's number and the number of processes. torchrun comes first,
/// as it runs inside a Slurm task.
const LAUNCHERS: [(&str, &str); 3] = [
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT"),
];

/// One of a few words, which `--help` lists.
pub fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.map(|(word, _)| word)).try_map(move |given| {
        choices
            .iter()
            .find(|(word, _)| *word == given)
            .map(|(_, value)| *value)
            .ok_or("it is not in the list")
    })
}

pub fn trainer() -> impl TypedValueParser<Value = Target> {
    one_of([("megatron", Target::Megatron), ("slime", Target::Slime)])
}

pub fn device() -> impl TypedValueParser<Value = Choice> {
    one_of([("auto", Choice::Auto), ("cpu", Choice::Cpu), ("cuda", Choice::Cuda)])
}

pub fn precision() -> impl TypedValueParser<Value = Precision> {
    one_of([("f32", Precision::F32), ("bf16", Precision::Bf16)])
}

/// The factor for an adapter's change.
pub fn scale(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|scale: &f32| scale.is_finite()).ok_or("expected a number, such as 0.5")
}

/// Bytes, from `5GB`, `1.5 GiB` or a plain number.
pub fn size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase().replace('_', "");
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = lower[number.len()..].strip_suffix('b').unwrap_or(&lower[number.len()..]);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes =
        number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * base.powi(power as i32));
    match bytes {
        Some(bytes) if (1.0..1e18).contains(&bytes) => Ok(bytes.round() as u64),
        _ => Err("expected a size above zero, such as 5GB, 512MiB or a number of bytes".into()),
    }
}

pub fn dtype(text: &str) -> Result<DType, String> {
    match text.to_lowercase().trim_start_matches("torch.") {
        "bf16" | "bfloat16" => Ok(DType::BF16),
        "f16" | "fp16" | "float16" | "half" => Ok(DType::F16),
        "f32" | "fp32" | "float32" | "float" => Ok(DType::F32),
        _ => Err("expected bf16, f16 or f32".into()),
    }
}

/// `I/N`, or `auto`.
pub fn part(text: &str) -> Result<Part, String> {
    if text == "auto" {
        return launched_part(|name| std::env::var(name).ok()?.trim().parse().ok());
    }
    match text.split_once('/').map(|(index, count)| (index.parse(), count.parse())) {
        Some((Ok(index), Ok(count))) => checked_part(index, count),
        _ => Err("expected I/N, such as 0/8, or auto".into()),
    }
}

fn checked_part(index: usize, count: usize) -> Result<Part, String> {
    if !(1..=MOST_PARTS).contains(&count) {
        return Err(format!("the number of parts must be from 1 to {MOST_PARTS}"));
    }
    if index >= count {
        return Err(format!("there is no part {index} of {count}: they count from 0 to {}", count - 1));
    }
    Ok(Part { index, count })
}

fn launched_part(variable: impl Fn(&str) -> Option<usize>) -> Result<Part, String> {
    let [torchrun, task, array] = LAUNCHERS.map(|(index, count)| variable(index).zip(variable(count)));
    // An array may start at any number and go in steps, and each of its jobs may have several tasks.
    let array = array.map(|(id, count)| {
        let first = variable("SLURM_ARRAY_TASK_MIN").unwrap_or(0);
        (id.saturating_sub(first) / variable("SLURM_ARRAY_TASK_STEP").unwrap_or(1).max(1), count)
    });
    if torchrun.or(task).or(array).is_none() {
        return Err(
            "neither torchrun's RANK and WORLD_SIZE nor Slurm's SLURM_PROCID and SLURM_NTASKS are set; give I/N, such as 0/8".into(),
        );
    }
    let ((index, count), (job, jobs)) = (torchrun.or(task).unwrap_or((0, 1)), array.unwrap_or((0, 1)));
    checked_part(index, count)?;
    checked_part(job.saturating_mul(count).saturating_add(index), jobs.saturating_mul(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_both_kinds_of_unit() {
        for (text, bytes) in [
            ("5GB", 5_000_000_000),
            ("1.5 gib", 3 << 29),
            ("2M", 2_000_000),
            ("4096", 4096),
            ("5e9", 5_000_000_000),
        ] {
            assert_eq!(size(text), Ok(bytes));
        }
        for text in ["0", "-1GB", "GB", "5 parsecs", "", "inf", "1e30"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_launcher_decides_the_part() {
        let part = |set: &[(&str, usize)]| {
            launched_part(|name| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1))
                .map(|part| part.to_string())
        };
        let task = [("SLURM_PROCID", 1), ("SLURM_NTASKS", 2)];
        let array = [("SLURM_ARRAY_TASK_ID", 3), ("SLURM_ARRAY_TASK_MIN", 1), ("SLURM_ARRAY_TASK_COUNT", 4)];
        assert_eq!(part(&task).unwrap(), "1/2");
        assert_eq!(part(&[task, [("RANK", 9), ("WORLD_SIZE", 16)]].concat()).unwrap(), "9/16");
        assert_eq!(part(&array).unwrap(), "2/4");
        assert_eq!(part(&[&task[..], &array].concat()).unwrap(), "5/8");
        assert!(part(&[("RANK", 0)]).is_err());
    }
}
