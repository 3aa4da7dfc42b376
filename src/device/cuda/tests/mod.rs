//! What the tests of the CUDA device share. Without a GPU they say that they were skipped.

mod operations;
mod runtime;

use std::io::Write;

use fastrand::Rng;
use half::bf16;

use super::*;
use crate::device::Cpu;
use crate::error::Error;

/// The value, or nothing after a line that the test harness does not capture.
fn available<T>(opened: Result<T>) -> Option<T> {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let required = std::env::var_os("ZOO_REQUIRE_GPU").is_some();
    let skip = |error: &Error| {
        assert!(!required, "{error}");
        writeln!(std::io::stderr(), "{test} skipped: {error}").unwrap();
    };
    opened.inspect_err(skip).ok()
}

fn devices() -> Vec<Cuda> {
    let open = |precision| Cuda::open(precision).unwrap();
    available(Gpu::get()).map_or(Vec::new(), |_| [Precision::F32, Precision::Bf16].map(open).into())
}

/// Values in -1..1 that bfloat16 holds, so that all devices start alike.
fn values(seed: usize, count: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(seed as u64);
    (0..count).map(|_| bf16::from_f32(2.0 * rng.f32() - 1.0).to_f32()).collect()
}

fn tensor_of(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_bytes(DType::F32, shape.to_vec(), bytemuck::cast_slice(values).to_vec()).unwrap()
}

fn tensor(seed: usize, shape: &[usize]) -> Tensor {
    tensor_of(shape, &values(seed, shape.iter().product()))
}

fn matrix(device: &dyn Device, seed: usize, rows: usize, columns: usize) -> Result<Matrix> {
    device.upload(&values(seed, rows * columns), columns)
}

fn read(device: &dyn Device, x: Result<Matrix>) -> Vec<f32> {
    let x = x.unwrap();
    let mut out = vec![f32::NAN; x.rows * x.columns];
    device.download(&x, &mut out).unwrap();
    out
}

fn assert_close(case: &str, cuda: &Cuda, found: &[f32], expected: &[f32]) {
    let largest = expected.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
    let allowed = largest * if cuda.dtype == DType::F32 { 1e-5 } else { 1e-2 };
    assert!(largest > 0.0 && found.len() == expected.len(), "{case}");
    let right = |at: &usize| (found[*at] - expected[*at]).abs() <= allowed;
    let wrong: Vec<usize> = (0..found.len()).filter(|at| !right(at)).collect();
    if let Some(&at) = wrong.first() {
        let (dtype, count) = (cuda.dtype, wrong.len());
        panic!("{case}, {dtype}: {count} are wrong; element {at} is {} for {}", found[at], expected[at]);
    }
}

fn agree(devices: &[Cuda], case: &str, run: impl Fn(&dyn Device) -> Result<Matrix>) {
    for cuda in devices {
        assert_close(case, cuda, &read(cuda, run(cuda)), &read(&Cpu, run(&Cpu)));
        assert_eq!(cuda.take_notes(), [""; 0], "{case}");
    }
}

fn linear(seed: usize, shape: [usize; 2], dtype: DType, biased: bool) -> Linear {
    Linear {
        weight: tensor(seed, &shape).cast(dtype).unwrap(),
        bias: biased.then(|| tensor(seed + 1, &shape[..1])),
    }
}

fn norm(seed: usize, size: usize, biased: bool) -> Norm {
    Norm {
        scale: tensor(seed, &[size]),
        bias: biased.then(|| tensor(seed + 1, &[size])),
        epsilon: seed as f32 * 1e-2,
    }
}
