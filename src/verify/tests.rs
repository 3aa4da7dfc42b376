//! The comparison of weights, on tensors that are made to show one thing each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::allowance::{Allowance, Codes};
use super::causes::{Heads, Kind};
use super::difference::Pair;
use super::view::{ComparedWeight, Quantized, Weights, share};
use super::weights::WeightCheck;
use super::*;
use crate::checkpoint::Tensors;
use crate::config::Config;
use crate::engine::Part;
use crate::tensor::{DType, Tensor, from_f32, on_each_target};

const COLUMNS: usize = 64;

/// Roughly normal, and exact in bfloat16 only by chance.
fn values(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| (0..4).map(|_| random.f32() - 0.5).sum::<f32>() * 0.1).collect()
}

fn matrix(dtype: DType, values: &[f32]) -> Tensor {
    let mut bytes = vec![0; values.len() * dtype.size()];
    from_f32(dtype, values, &mut bytes).unwrap();
    Tensor::from_bytes(dtype, vec![values.len() / COLUMNS, COLUMNS], bytes).unwrap()
}

fn flipped(tensor: &Tensor, bit: usize) -> Tensor {
    let mut bytes = tensor.to_bytes().unwrap();
    bytes[bit / 8] ^= 1 << (bit % 8);
    Tensor::from_bytes(tensor.dtype(), tensor.shape().to_vec(), bytes).unwrap()
}

fn compared(a: &[Tensor], b: &[Tensor], grid: Option<Codes>, bases: &Tensors) -> Comparison {
    let side = |tensors: &[Tensor], grid: Option<Codes>| -> Weights {
        let quantized =
            grid.map(|grid| Quantized { grid, has_one_scale: false, scheme: String::new(), block: [1, 1] });
        let weight = |tensor| ComparedWeight {
            quantized: quantized.clone().map(Into::into),
            ..ComparedWeight::plain("", tensor)
        };
        (0..).zip(tensors).map(|(index, tensor)| (format!("m.w{index}.weight"), weight(tensor))).collect()
    };
    let (a, b) = (side(a, None), side(b, grid));
    let heads = Heads::of(&Config::parse(br#"{"num_attention_heads": 4, "head_dim": 16}"#).unwrap());
    let names = a.keys().map(String::as_str).collect();
    let check =
        WeightCheck { sides: [&a, &b], names, bases, heads, options: &Verify::default(), calibrated: None };
    check.run().unwrap()
}

fn differing(a: &Tensor, b: &Tensor) -> Option<Finding> {
    compared(std::slice::from_ref(a), std::slice::from_ref(b), None, &Tensors::new()).differing.pop()
}

/// The two must differ.
fn cause(a: &Tensor, b: &Tensor) -> Option<Kind> {
    differing(a, b).unwrap().cause.map(|cause| cause.kind)
}

#[test]
fn every_tensor_is_in_one_part_even_a_copy_of_a_copy() {
    let weight = |(name, of): (&str, Option<&str>)| {
        let plain = ComparedWeight::plain(name, &Tensor::zeros(DType::F32, vec![4]));
        (name.to_owned(), ComparedWeight { copy_of: of.map(Into::into), ..plain })
    };
    let a = Weights::from([("a", None), ("b", None), ("c", Some("a")), ("d", Some("c"))].map(weight));
    let b = Weights::from([("a", None), ("e", None)].map(weight));
    let parts = [0, 1].map(|index| share(&[&a, &b], Some(Part { index, count: 2 })));
    assert_eq!(parts, [vec!["a", "b", "c"], vec!["d", "e"]]);
}

#[test]
fn values_of_two_types_are_equal_only_if_they_are_exactly() {
    use DType::*;
    let of = |dtype: DType, bytes: &[u8]| Tensor::from_bytes(dtype, vec![1], bytes.to_vec()).unwrap();
    let int = |dtype: DType, value: i64| of(dtype, &value.to_le_bytes()[..dtype.size()]);
    let (single, double) =
        (|value: f32| of(F32, &value.to_le_bytes()), |value: f64| of(F64, &value.to_le_bytes()));
    for (a, b, equal) in [
        (int(I32, -1), int(I64, -1), true),
        (int(I8, -3), single(-3.0), true),
        (int(U8, 255), int(I8, -1), false),
        (int(U64, -1), int(I64, -1), false),
        (int(I32, 1 << 24), int(I64, (1 << 24) + 1), false),
        (int(I64, 1 << 60), double(2f64.powi(60)), true),
        (int(I64, (1 << 60) + 1), double(2f64.powi(60)), false),
        (single(0.5), double(0.5), true),
        (single(0.1), double(0.1), false),
        (int(F8E4M3, 56), single(56.0), false),
        (int(F8E4M3, 56), int(F8E5M2, 56), false),
    ] {
        let comparison = compared(std::slice::from_ref(&a), std::slice::from_ref(&b), None, &Tensors::new());
        assert_eq!(comparison.equal == 1, equal, "{:?} and {:?}", a.to_bytes(), b.to_bytes());
    }
    assert!(differing(&double(0.1), &single(0.1)).is_none(), "it is rounded to nearest");
    assert!(differing(&int(I32, 1 << 24), &int(I64, (1 << 24) + 1)).is_some());
}

#[test]
fn any_flipped_bit_is_named_in_any_tile() {
    for dtype in [DType::BF16, DType::F16, DType::F32] {
        let mut plain = values(1, 80 * COLUMNS);
        plain[5000] = 0.0;
        let original = matrix(dtype, &plain).with_tile_bytes(4096);
        for (element, bit) in
            [0, 2047, 5000].into_iter().flat_map(|at| (0..8 * dtype.size()).map(move |bit| (at, bit)))
        {
            let other = flipped(&original, element * 8 * dtype.size() + bit).with_tile_bytes(4096);
            let found = compared(std::slice::from_ref(&original), &[other], None, &Tensors::new());
            let message = &found.differing[0].cause.as_ref().unwrap().message;
            assert_eq!(
                *message,
                format!("one flipped bit, in element [{}, {}]", element / COLUMNS, element % COLUMNS)
            );
        }
    }
}

#[test]
fn narrowing_passes_only_as_rounding_to_nearest() {
    let plain = values(2, 64 * COLUMNS);
    let (wide, narrow) = (matrix(DType::F32, &plain), matrix(DType::BF16, &plain));
    assert!(differing(&wide, &narrow).is_none() && differing(&narrow, &wide).is_none());
    assert!(differing(&narrow, &narrow.cast(DType::F16).unwrap()).is_none());
    let truncated: Vec<f32> = plain.iter().map(|value| f32::from_bits(value.to_bits() & !0xffff)).collect();
    assert!(differing(&wide, &matrix(DType::BF16, &truncated)).is_some());
    assert!(differing(&wide, &flipped(&narrow, 160)).is_some());
    let widened = narrow.cast(DType::F32).unwrap();
    assert_eq!(cause(&narrow, &flipped(&widened, 64)), Some(Kind::FlippedBit));
    assert_eq!(cause(&wide, &widened), Some(Kind::Rounded));
}

#[test]
fn usual_mistakes_are_told_apart() {
    let a = matrix(DType::BF16, &values(3, 64 * COLUMNS));
    let changed =
        |change: fn(&mut f32)| a.map(DType::BF16, move |values| values.iter_mut().for_each(change)).unwrap();
    let rolled = |axis, by| {
        Tensor::concat(vec![a.slice(axis, by..64).unwrap(), a.slice(axis, 0..by).unwrap()], axis).unwrap()
    };
    let paired =
        a.reshape(vec![4, 8, 2, 64]).unwrap().permute(&[0, 2, 1, 3]).unwrap().reshape(vec![64, 64]).unwrap();
    let cases = [
        (a.permute(&[1, 0]).unwrap(), Kind::Transposed),
        (rolled(0, 32), Kind::HalvesSwapped),
        (rolled(1, 32), Kind::HalvesSwapped),
        (rolled(0, 5), Kind::Reordered),
        (paired, Kind::RopeOrder),
        (changed(|value| *value += 1.0), Kind::OffByOne),
        (changed(|value| *value *= 1.5), Kind::Scaled),
        (changed(|value| *value = 0.0), Kind::Zeros),
        (changed(|value| *value = f32::NAN), Kind::NotFinite),
        (a.slice(0, 0..60).unwrap(), Kind::Padded),
    ];
    for (b, kind) in cases {
        assert_eq!(cause(&a, &b), Some(kind));
    }
    assert_eq!(cause(&a, &matrix(DType::BF16, &values(4, 64 * COLUMNS))), None);
}

/// INT4 on the nearest codes, with each group's values then moved by `change`.
fn int4(plain: &[f32], change: impl Fn(usize, f32, f32) -> f32) -> Tensor {
    let mut values = Vec::new();
    for group in plain.chunks(32) {
        let step = largest(group.iter().copied()) / 7.0;
        for value in group {
            values.push(change(values.len(), (value / step).round() * step, step));
        }
    }
    matrix(DType::BF16, &values)
}

#[test]
fn a_quantized_tensor_may_not_hide_a_fault_in_its_error() {
    let plain: Vec<Vec<f32>> = (0..4).map(|seed| values(seed, 64 * COLUMNS)).collect();
    let originals: Vec<Tensor> = plain.iter().map(|plain| matrix(DType::F32, plain)).collect();
    let failures = |first: &dyn Fn(usize, f32, f32) -> f32, rest: &dyn Fn(usize, f32, f32) -> f32| {
        let quantized: Vec<Tensor> =
            (0..4).map(|index| int4(&plain[index], if index == 0 { first } else { rest })).collect();
        compared(&originals, &quantized, Some(Codes::Integer { bits: 4, group: 32 }), &Tensors::new())
            .differing
            .len()
    };
    let nearest = |_, value, _| value;
    let calibrated = |at: usize, value, step| value + [step, 0.0, 0.0, 0.0, -step, 0.0, 0.0, 0.0][at % 8];
    assert_eq!((failures(&nearest, &nearest), failures(&calibrated, &calibrated)), (0, 0));
    let faults: [&dyn Fn(usize, f32, f32) -> f32; 4] = [
        &|at, value, step| if at == 77 { value + 2.0 * step } else { value },
        &|at, value, _| if at / 32 == 9 { value * 2.0 } else { value },
        &|at, value, _| if at / 32 == 9 { 0.0 } else { value },
        &|_, value, _| value * 1.08,
    ];
    for fault in faults {
        assert_eq!(failures(fault, &nearest), 1);
    }
    assert_eq!((failures(&calibrated, &nearest), failures(faults[3], &calibrated)), (1, 1));
    assert_eq!(
        failures(
            &|at, value, step| if at / 32 == 9 { value * 4.0 } else { calibrated(at, value, step) },
            &calibrated
        ),
        1
    );
}

#[test]
fn a_merge_is_held_to_one_rounding() {
    let base = matrix(DType::BF16, &values(5, 64 * COLUMNS));
    let sum = |scale: f32, dtype| {
        let sums = base
            .to_f32()
            .unwrap()
            .into_iter()
            .zip(values(6, 64 * COLUMNS))
            .map(|(base, change)| base + scale * change);
        matrix(dtype, &sums.collect::<Vec<_>>())
    };
    let bases = Tensors::from([("m.w0.weight".into(), base.clone())]);
    let found = |merged: Tensor| compared(&[sum(0.01, DType::F32)], &[merged], None, &bases).differing;
    assert!(found(sum(0.01, DType::BF16)).is_empty());
    assert!(!found(sum(0.0105, DType::BF16)).is_empty());
    assert_eq!(found(base.clone())[0].cause.as_ref().unwrap().kind, Kind::NotMerged);
}

#[test]
fn differences_are_the_same_on_each_target() {
    let ours = values(1, 3 * COLUMNS);
    let theirs: Vec<f32> = ours.iter().zip(values(2, ours.len())).map(|(x, noise)| x + noise / 8.0).collect();
    let grids = [Codes::Integer { bits: 4, group: 24 }, Codes::Fp4 { group: Some(16) }, Codes::Fp8];
    for allowance in grids.map(Allowance::Quantized).into_iter().chain([Allowance::Rounded]) {
        let pair =
            Pair { original: matrix(DType::BF16, &ours), derived: matrix(DType::BF16, &theirs), allowance };
        let mut found = Vec::new();
        on_each_target(|| {
            let difference = pair.compare(0..ours.len()).unwrap();
            assert!(difference.excess.count > 0);
            found.push(format!("{difference:?}"));
        });
        assert!(found.iter().all(|each| *each == found[0]), "{found:#?}");
    }
}

#[test]
fn wrong_guesses_about_a_tensor_that_moved_a_little_read_only_samples() {
    let before = values(1, 512 * COLUMNS);
    let after: Vec<f32> =
        before.iter().zip(values(2, before.len())).map(|(x, noise)| x + noise / 50.0).collect();
    let (stored, read) = (matrix(DType::F32, &after), Arc::new(AtomicUsize::new(0)));
    let counter = read.clone();
    let counted = Tensor::computed(DType::F32, stored.shape().to_vec(), vec![], move |region, out| {
        counter.fetch_add(region.elements(), Relaxed);
        stored.fill(region, out)
    });
    assert_eq!(cause(&matrix(DType::F32, &before), &counted), None);
    assert!(read.load(Relaxed) < after.len() * 3 / 2, "{read:?} of {}", after.len());
}
