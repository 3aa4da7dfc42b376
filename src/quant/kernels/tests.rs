use super::*;
use crate::quant::{Exponent, Fp8, Int4, Method, Strategy};
use crate::tensor::on_each_target;

fn every_bf16() -> impl Iterator<Item = bf16> {
    (0..=u16::MAX).map(bf16::from_bits)
}

/// A small float's magnitudes by code, from the format's definition.
fn magnitudes(codes: u8, fraction_bits: i32, bias: i32) -> Vec<f64> {
    let value = |code: u8| {
        let (exponent, fraction) = (i32::from(code >> fraction_bits), code & ((1 << fraction_bits) - 1));
        let significand = f64::from(fraction) / 2f64.powi(fraction_bits) + f64::from(exponent.min(1));
        significand * 2f64.powi(exponent.max(1) - bias)
    };
    (0..codes).map(value).collect()
}

fn nearest(magnitudes: &[f64], value: f32) -> u8 {
    let magnitude = f64::from(value.abs()).min(magnitudes[magnitudes.len() - 1]);
    let above = magnitudes.partition_point(|known| *known < magnitude);
    let middle = (magnitudes[above] + magnitudes[above.max(1) - 1]) / 2.0;
    (above - usize::from(magnitude < middle || (magnitude == middle && above % 2 == 1))) as u8
}

#[test]
fn every_bf16_gets_its_nearest_e4m3_on_both_paths() {
    let table = magnitudes(127, 3, 7);
    let inputs: Vec<bf16> = every_bf16().collect();
    let (mut portable, mut wide) = (vec![0; inputs.len()], vec![0; inputs.len()]);
    e4m3::encode_scaled::<bf16, f32>(&inputs, 1.0, &mut portable);
    vectorized(
        #[inline(always)]
        || e4m3::encode_scaled::<bf16, f32>(&inputs, 1.0, &mut wide),
    );
    for ((input, portable), wide) in inputs.iter().zip(portable).zip(wide) {
        if input.is_nan() {
            assert!(!bf16::amax(&[bf16::ONE, *input]).is_finite());
        } else {
            let expected = nearest(&table, input.to_f32()) | u8::from(input.is_sign_negative()) << 7;
            assert_eq!((portable, wide), (expected, expected), "{input}");
        }
    }
    for (code, magnitude) in table.iter().enumerate() {
        assert_eq!(f64::from(e4m3::value(code as u8)), *magnitude);
        assert_eq!(e4m3::value(code as u8 | 0x80).to_bits(), (-*magnitude as f32).to_bits());
    }
}

#[test]
fn every_bf16_gets_its_nearest_e2m1() {
    let table = magnitudes(8, 1, 1);
    assert_eq!(table, [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
    for input in every_bf16().filter(|input| !input.is_nan()) {
        let expected = nearest(&table, input.to_f32()) | u8::from(input.is_sign_negative()) << 3;
        assert_eq!(e2m1::code(input.to_f32()), expected, "{input}");
    }
    for (code, magnitude) in table.iter().enumerate() {
        assert_eq!([e2m1::value(code as u8), -e2m1::value(code as u8 | 8)], [*magnitude as f32; 2]);
    }
}

#[test]
fn halves_widen_and_round_as_the_half_crate_does() {
    let mut random = fastrand::Rng::with_seed(1);
    for half in (0..=u16::MAX).map(f16::from_bits) {
        if !half.is_finite() {
            assert!(!half.widen().is_finite());
            continue;
        }
        assert_eq!(half.widen().to_bits(), half.to_f32().to_bits());
        for nudge in [0x1000, 0x8000, random.u32(..1 << 23)] {
            let value = f32::from_bits(half.to_f32().to_bits() + nudge);
            assert_eq!(<f16 as Float>::round(value).to_bits(), f16::from_f32(value).to_f32().to_bits());
            assert_eq!(<bf16 as Float>::round(value).to_bits(), bf16::from_f32(value).to_f32().to_bits());
        }
    }
}

#[test]
fn a_zero_group_has_zero_values_and_a_positive_scale() {
    for method in [Method::Rtn, Method::Minmax, Method::Mse] {
        for asymmetric in [false, true] {
            let (mut packed, mut grids) = ([0; 16], [Grid::default()]);
            let int4 = Int4 { group: Some(32), method, asymmetric };
            assert!(int4::encode(int4, &[f16::ZERO; 32], 32, &[1.0; 32], &mut packed, &mut grids));
            assert!(grids[0].scale > 0.0, "{int4:?}");
            assert!(packed.iter().all(|byte| grids[0].value(byte & 15) == 0.0 && byte >> 4 == byte & 15));
        }
    }
    for power_of_two in [false, true] {
        let fp8 = Fp8 { strategy: Strategy::Channel, power_of_two, scale_dtype: DType::F32 };
        let (mut codes, mut scales) = ([1; 32], [0.0]);
        assert!(e4m3::encode_blocks(fp8, &[f16::ZERO; 32], 32, [1, 32], &mut codes, &mut scales));
        assert!(codes == [0; 32] && scales[0] > 0.0);
    }
}

const COLUMNS: usize = 1280;

/// Rows of many sizes, with outliers, zeros, ties and only one sign, by arithmetic that is the same everywhere.
fn weights() -> Vec<f32> {
    let noise = |index: usize| {
        let hash = blake3::hash(&(index as u32).to_le_bytes());
        hash.as_bytes()[..4].iter().map(|byte| f32::from(*byte) - 127.5).sum::<f32>() / 147.0
    };
    let value = |index: usize| match index / COLUMNS {
        0 => noise(index) * 0.02,
        1 => noise(index) * if index.is_multiple_of(97) { 3.0 } else { 0.02 },
        2 => noise(index).abs() * 1000.0,
        3 => -noise(index).abs() * 1e-7,
        4 => (noise(index) * 4.0).trunc() / 2.0,
        _ => noise(index) * (index / 200 % 2) as f32,
    };
    (0..6 * COLUMNS).map(value).collect()
}

fn importance() -> Vec<f32> {
    (0..COLUMNS).map(|column| 0.5 + (column * column % 13) as f32 / 4.0).collect()
}

/// The `mse` method as it was released, one number at a time.
fn plain_search<T: Float>(values: &[f32], importance: &[f32], asymmetric: bool) -> Grid {
    let squares: f32 = values.iter().map(|value| value * value).sum();
    let mean_square = (squares / values.len() as f32).max(f32::MIN_POSITIVE);
    let (low, high) = values.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
    let full = if asymmetric { high / 15.0 - low / 15.0 } else { (high / 7.0).max(low / -8.0) };
    let scale = |index: usize| T::round((full * (1.16 - (1.16f32 - 0.85) * index as f32 / 31.0)).max(6e-8));
    let candidates = (0..32).map(|index| {
        let inverse = 1.0 / scale(index);
        let centre = (-0.5 - (low + high) * 0.5 * inverse).clamp(-8.0, 7.0).round_ties_even();
        let zero = if asymmetric { centre } else { 0.0 };
        let (mut error, mut drift) = (0.0, 0.0);
        for (value, importance) in values.iter().zip(importance) {
            let steps = value * inverse + zero;
            let miss = steps.clamp(-8.0, 7.0).round_ties_even() - steps;
            error += importance * (0.5 + 0.5 * value * value / mean_square).sqrt() * miss * miss;
            drift += value * miss;
        }
        let step = scale(index) * (1.0 / scale(0));
        ((error + 8.0 / squares.max(1e-30) * drift * drift) * step * step, Grid { scale: scale(index), zero })
    });
    candidates.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
}

#[test]
fn the_search_finds_the_grids_of_its_plain_definition_on_each_target() {
    let (weights, importance) = (weights(), importance());
    for (dtype, group) in [(DType::BF16, 32), (DType::F16, 128), (DType::F32, 20), (DType::BF16, COLUMNS)] {
        for asymmetric in [false, true] {
            let groups = weights.chunks(group).zip(importance.chunks(group).cycle());
            let plain = |(values, importance)| with_float!(dtype, T => plain_search::<T>(values, importance, asymmetric));
            let expected: Vec<Grid> = groups.map(plain).collect();
            on_each_target(|| {
                let (mut found, mut costs) = (vec![Grid::default(); expected.len()], [0.0; COLUMNS]);
                for (row, grids) in weights.chunks(COLUMNS).zip(found.chunks_mut(COLUMNS / group)) {
                    with_float!(dtype, T => with_target(#[inline(always)] |target| {
                        search::without_data::<T>(target, row, &importance, asymmetric, &mut costs, grids)
                    }));
                }
                assert_eq!(found, expected, "{dtype} in groups of {group}");
            });
        }
    }
}

/// A checksum of the codes and scales that every encoder gives.
fn checksum_of_encoders<T: Float>(weights: &[T]) -> u32 {
    let (importance, mut crc) = (importance(), crc32fast::Hasher::new());
    let (mut codes, mut exponents) = (vec![0; weights.len()], vec![0; weights.len() / 16]);
    let half = weights.len() / 2;
    for method in [Method::Rtn, Method::Minmax, Method::Mse] {
        for (group, asymmetric) in [(32, false), (128, false), (40, method != Method::Rtn)] {
            let int4 = Int4 { group: Some(group), method, asymmetric };
            let mut grids = vec![Grid::default(); weights.len() / group];
            assert!(int4::encode(int4, weights, COLUMNS, &importance, &mut codes[..half], &mut grids));
            crc.update(&codes[..half]);
            for grid in grids {
                crc.update(&grid.scale.to_le_bytes());
                crc.update(&[grid.zero_code()]);
            }
        }
    }
    let fp8 = Fp8 { strategy: Strategy::Channel, power_of_two: false, scale_dtype: DType::F32 };
    let mut scales = [0.0; 20];
    widely_vectorized(
        #[inline(always)]
        || {
            assert!(e4m3::encode_blocks(fp8, weights, COLUMNS, [4, 128], &mut codes, &mut scales));
            crc.update(&codes);
            crc.update(bytemuck::cast_slice(&scales));
            assert!(int8::encode(weights, COLUMNS, &mut codes, &mut scales));
            crc.update(&codes);
            crc.update(bytemuck::cast_slice(&scales));
            assert!(mx::encode_fp8(weights, COLUMNS, &mut codes, &mut exponents));
            crc.update(&codes);
            crc.update(&exponents);
            assert!(mx::encode_fp4(Exponent::Nearest, weights, COLUMNS, &mut codes[..half], &mut exponents));
            crc.update(&codes);
            crc.update(&exponents);
            for importance in [None, Some(&*importance)] {
                nvfp4::encode(weights, COLUMNS, 0.75, importance, &mut codes[..half], &mut exponents);
                crc.update(&codes);
                crc.update(&exponents);
            }
        },
    );
    crc.finalize()
}

/// The checksums are constants so that aarch64 is held to x86-64, and a new release to the last.
#[test]
fn every_encoder_gives_the_same_bytes_on_each_target() {
    let weights = weights();
    let brain: Vec<bf16> = weights.iter().copied().map(bf16::from_f32).collect();
    let half: Vec<f16> = weights.iter().copied().map(f16::from_f32).collect();
    on_each_target(|| {
        let found =
            [checksum_of_encoders(&brain), checksum_of_encoders(&half), checksum_of_encoders(&weights)];
        assert_eq!(found, [3703870104, 1903195578, 3953354661]);
    });
}
