//! Parsers for the values of options.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::device::{DeviceChoice, Precision};
use crate::job::{FloatType, Part, Trainer};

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

/// The name of the first of these options that the user gave.
pub fn first_given<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find_map(|(name, given)| given.then_some(name))
}

pub fn trainer() -> impl TypedValueParser<Value = Trainer> {
    one_of([
        ("megatron", Trainer::Megatron),
        ("slime", Trainer::Slime),
        ("bridge", Trainer::Bridge),
        ("miles", Trainer::Miles),
    ])
}

pub fn device() -> impl TypedValueParser<Value = DeviceChoice> {
    one_of([("auto", DeviceChoice::Auto), ("cpu", DeviceChoice::Cpu), ("cuda", DeviceChoice::Cuda)])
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

pub fn dtype(text: &str) -> Result<FloatType, String> {
    match text.to_lowercase().trim_start_matches("torch.") {
        "bf16" | "bfloat16" => Ok(FloatType::Bf16),
        "f16" | "fp16" | "float16" | "half" => Ok(FloatType::F16),
        "f32" | "fp32" | "float32" | "float" => Ok(FloatType::F32),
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
    let part = Part { index, count };
    part.check().map(|()| part).map_err(|error| error.to_string())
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
