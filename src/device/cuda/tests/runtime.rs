//! Transfers, weights, launches and the compiler.

use super::*;
use crate::context::{Context, check_cancelled, on_pool};
use crate::device::Score;
use crate::device::cuda::compiler::{Compiler, Nvrtc};
use crate::device::cuda::signature::{Signature, Value};

#[test]
fn transfers_of_several_pieces_keep_every_value() {
    let sent = values(1, 1003 * 1501);
    for cuda in devices() {
        assert!(read(&cuda, cuda.upload(&sent, 1501)) == sent);
    }
}

#[test]
fn linear_layers_of_every_stored_type_whole_and_in_slabs() {
    let devices = devices();
    for budget in [1 << 20, 1] {
        devices.iter().for_each(|cuda| cuda.weights.borrow_mut().budget = budget);
        for (seed, dtype) in [DType::BF16, DType::F16, DType::F32, DType::F64].into_iter().enumerate() {
            let layer = linear(seed, [45, 37], dtype, seed % 2 == 0);
            agree(&devices, &dtype.to_string(), |device| device.linear(&matrix(device, 9, 19, 37)?, &layer));
        }
    }
}

#[test]
fn experts_with_any_number_of_rows() {
    let (devices, counts) = (devices(), [1, 33, 70, 131, 100]);
    for (shape, budget) in [([136, 200], 1 << 20), ([24, 8], 500), ([10, 12], 1 << 20)] {
        devices.iter().for_each(|cuda| cuda.weights.borrow_mut().budget = budget);
        let experts = [0, 1, 2, 3, 4].map(|seed| linear(seed, shape, DType::BF16, seed % 2 == 0));
        let groups: Vec<_> = counts.into_iter().zip(&experts).collect();
        agree(&devices, &format!("{shape:?}"), |device| {
            device.grouped_linear(&matrix(device, 9, counts.iter().sum(), shape[1])?, &groups)
        });
    }
}

#[test]
fn weights_arrive_whether_announced_skipped_repeated_or_kept() {
    let devices = devices();
    let layers: Vec<Linear> = (0..7).map(|seed| linear(seed, [16, 24], DType::BF16, false)).collect();
    for keep in [false, true] {
        for cuda in &devices {
            cuda.weights.borrow_mut().budget = 2 * layers[0].weight.bytes();
            cuda.schedule(layers[..6].iter().map(|layer| layer.weight.clone()).collect());
            keep.then(|| cuda.keep_weights());
        }
        for index in [1, 6, 4, 0, 5, 5] {
            agree(&devices, "linear", |device| device.linear(&matrix(device, 9, 3, 24)?, &layers[index]));
        }
    }
}

#[test]
fn a_later_pass_on_kept_weights_sends_nothing_for_experts_that_were_skipped() {
    let [skipped, used] = [1, 2].map(|seed| linear(seed, [16, 24], DType::BF16, false));
    for cuda in devices() {
        cuda.keep_weights();
        for on_their_way in [2, 0] {
            cuda.schedule(vec![skipped.weight.clone(), used.weight.clone()]);
            assert_eq!(cuda.weights.borrow().arriving.len(), on_their_way);
            cuda.linear(&matrix(&cuda, 3, 3, 24).unwrap(), &used).unwrap();
        }
    }
}

#[test]
fn a_weight_that_cannot_be_read_fails_only_when_it_is_used() {
    let unreadable =
        Tensor::computed(DType::BF16, vec![16, 24], Vec::new(), |_, _| Err(Error::new("unreadable")));
    let (bad, good) = (Linear { weight: unreadable, bias: None }, linear(1, [16, 24], DType::BF16, false));
    for cuda in devices() {
        cuda.schedule(vec![bad.weight.clone(), good.weight.clone(), bad.weight.clone()]);
        let x = matrix(&cuda, 2, 3, 24).unwrap();
        assert!(cuda.linear(&x, &good).is_ok());
        assert_eq!(cuda.linear(&x, &bad).err().unwrap().to_string(), "unreadable");
    }
}

#[test]
fn readers_work_in_the_context_of_a_job_with_one_thread() {
    let Some(_) = available(Gpu::get()) else { return };
    let (context, weight) = (Context::default().threads(1), tensor(1, &[16, 24]));
    let read_on_pool = move |region: &_, out: &mut [u8]| {
        check_cancelled()?;
        on_pool(|| weight.fill(region, out))
    };
    let layer =
        Linear { weight: Tensor::computed(DType::F32, vec![16, 24], Vec::new(), read_on_pool), bias: None };
    let outcome = context.enter(|| {
        let cuda = Cuda::open(Precision::F32)?;
        let x = matrix(&cuda, 2, 3, 24)?;
        cuda.linear(&x, &layer).unwrap();
        context.cancel();
        cuda.linear(&x, &layer).map(drop)
    });
    assert_eq!(outcome.unwrap_err().to_string(), "interrupted");
}

/// The two routers share one kernel, and need different amounts of shared memory.
#[test]
fn two_jobs_use_the_gpu_at_once() {
    let Some(_) = available(Gpu::get()) else { return };
    let job = |experts: usize| {
        let (cuda, layer) = (Cuda::open(Precision::F32)?, linear(experts, [experts, 8], DType::BF16, true));
        let (score, bias, groups) = (Score::Sigmoid, None, None);
        let router = Router { experts, score, bias, groups, top_k: 2, normalise: false, scale: 1.0 };
        let choose = |device: &dyn Device| {
            device.choose_experts(&device.linear(&matrix(device, 1, 3, 8)?, &layer)?, &router)
        };
        let expected = choose(&Cpu)?.0;
        (0..300).try_for_each(|_| choose(&cuda).map(|found| assert_eq!(found.0, expected)))
    };
    let in_context = |experts| Context::default().threads(2).enter(|| job(experts));
    both(|| in_context(4), || in_context(200)).unwrap();
}

#[test]
fn a_launch_that_would_leave_its_buffers_is_refused_and_harms_nothing() {
    for cuda in devices() {
        let [mut large, small] = [5, 4].map(|rows| matrix(&cuda, 1, rows, 8).unwrap());
        for (outcome, cause) in [
            (cuda.add(&mut large, &small), "the kernel add: the argument for `const Element* y`"),
            (cuda.pick_rows(&small, &[0, 4]).map(drop), "`const Element* x`"),
            (cuda.pick_columns(&small, None, &[16]).map(drop), "requires picks.max <"),
            (cuda.mix_rows(&small, &[0, 1], &[1.0], 2).map(drop), "`const float* weights`"),
        ] {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
        assert_eq!(read(&cuda, cuda.pick_rows(&small, &[3])), values(1, 32)[24..]);
    }
}

/// This needs no GPU.
#[test]
fn arguments_are_checked_against_the_declaration() {
    let source = "
KERNEL __launch_bounds__(32)
    pick(Element* __restrict__ x COUNT((picks.max + 1) * size), const unsigned* picks COUNT(gridDim.x),
         const float* bias COUNT_OR_NULL(2 + size / 2 * 3), int size) REQUIRES(size % 2 == 0, 0 < size) {}";
    let signature = Signature::all_in(source).unwrap().remove(0);
    let (buffer, int) = (|bytes| Value::Buffer { bytes }, Value::Integer);
    let picks = |count, max| Value::Table { kind: "const unsigned*", count, max };
    let fitting = [buffer(80), picks(3, 9), buffer(32), int(4)];
    let check = |values: &[Value], bf16| signature.check(values, &[("gridDim.x", 3), ("BF16", bf16)]);
    let with = |index: usize, value| {
        let mut values = fitting;
        values[index] = value;
        check(&values, 1).is_ok()
    };
    assert!(check(&fitting, 1).is_ok() && with(2, Value::Null));
    assert!(check(&fitting, 0).is_err() && check(&fitting[..3], 1).is_err());
    let wrong = [
        &[buffer(79), Value::Null, int(80), picks(99, 0)][..],
        &[picks(2, 9), picks(3, 10), buffer(12)],
        &[buffer(31)],
        &[int(3), int(0), Value::Float, buffer(4)],
    ];
    for (index, values) in wrong.into_iter().enumerate() {
        assert!(!values.iter().any(|&value| with(index, value)), "argument {index}");
    }
    assert!(Signature::all_in("\nKERNEL unbounded(float* x) {}").is_err());
}

/// This needs NVRTC but no GPU.
#[test]
fn every_kernel_compiles() {
    let nvrtc = Nvrtc::load(13);
    assert!(nvrtc.is_ok() || std::env::var_os("ZOO_REQUIRE_NVRTC").is_none(), "{:?}", nvrtc.err());
    let Some(nvrtc) = available(nvrtc) else { return };
    let compiler = Compiler::new(nvrtc, 90).unwrap();
    let sizes = [("F16", 0), ("KEY_SIZE", 32), ("VALUE_SIZE", 16), ("STATE_SIZE", 10), ("BY_CHANNEL", 1)];
    let fused = [("START", 0), ("PAIRS", 8), ("INTERLEAVED", 0), ("NORMED", 1), ("LANES", 4), ("BATCH", 4)];
    let shaped = [
        (KernelFile::HEADS, &fused[..]),
        (KernelFile::ATTENTION, &[("STRIPS", 1), ("RANGED", 0)]),
        (KernelFile::ATTENTION, &[("STRIPS", 2), ("RANGED", 1)]),
    ];
    let plain = [
        KernelFile::ELEMENTS,
        KernelFile::ROWS,
        KernelFile::SCORES,
        KernelFile::DELTA_RULE,
        KernelFile::EXPERTS,
        KernelFile::STATE_SPACE,
        KernelFile::STREAMS,
        KernelFile::COMPRESSED,
    ];
    let plain = plain.into_iter().chain([KernelFile::ROUTER, KernelFile::QUANTIZE]);
    let all: Vec<_> = plain.map(|source| (source, &[][..])).chain(shaped).collect();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        assert!(
            name.ends_with(".cuh") || all.iter().any(|(source, _)| source.name == name),
            "{name} is not compiled"
        );
    }
    for (source, own) in all {
        for bf16 in [0, 1] {
            assert!(!compiler.image(source, &[&sizes, own, &[("BF16", bf16)]].concat()).unwrap().is_empty());
        }
        assert_eq!(Signature::all_in(source.text()).unwrap().len(), source.text().matches("KERNEL").count());
    }
}
